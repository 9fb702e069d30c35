// Jupyter serves a page in a sandbox, so a plain link from it is refused. A link works if it opens
// a tab of its own and has the _xsrf token of the page's URL, which JupyterLab gives as the base.
{
  const pageUrl = new URL(document.querySelector("base[href]")?.getAttribute("href") ?? "", location.href);
  if (pageUrl.searchParams.has("_xsrf")) {
    for (const link of document.querySelectorAll("a[href]")) {
      const url = URL.parse(link.getAttribute("href"), pageUrl);
      if (url?.origin !== pageUrl.origin) continue;
      if (url.pathname.endsWith(".html")) url.search = pageUrl.search;
      else url.pathname = url.pathname.replace("/files/", "/lab/tree/");
      Object.assign(link, { href: url, target: window === top ? "_self" : "_blank" });
    }
  }
}
