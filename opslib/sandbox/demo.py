"""The demo: backfill a sandbox, inject drift, find it, repair it, and take a record down."""

from opslib.errors import OpsError
from opslib.launch.launcher import launch_job
from opslib.model.kinds import DOCUMENTS, PROJECTS
from opslib.sandbox.environment import open_sandbox


def run_demo() -> None:
    with open_sandbox(seeded=(PROJECTS, DOCUMENTS)) as sandbox, sandbox.patch_environment():
        print("The sandbox is a generated Eagle, and a mirror that has its projects and documents.")
        _run_step(
            "1. Backfill the rest",
            "backfill",
            live=True,
            state=str(sandbox.directory / "state.json"),
        )
        sandbox.inject_drift()
        print("\nNow five pushes are lost, and a Track project hides a notification's comments.")
        reconcile = _run_step(
            "2. Reconcile finds the drift", "reconcile", comments=True, exit_code=3
        )
        dry_run = _run_step(
            "3. A dry run saves a plan to review",
            "repair",
            from_run=reconcile,
            hide_unpublished=True,
        )
        _run_step("4. Repair applies exactly that plan", "repair", plan=dry_run, live=True)
        _run_step("5. Reconcile again", "reconcile", comments=True)
        document_id = sandbox.collection.list_records("Document")[0]["_id"]
        print("\nNow a caller reports personal data in a document that Eagle still publishes.")
        _run_step(
            "6. A takedown hides it, and asks the public site until search agrees",
            "takedown",
            record_id=document_id,
            ticket="DEMO-1",
            live=True,
            wait="1m",
        )
    print('\nOpen a report.html in a browser. To try the jobs yourself, run "opslib sandbox".')


def _run_step(title: str, job: str, *, exit_code: int = 0, **parameters: object) -> str:
    """Run `job`, check that it exits with `exit_code`, and return the run's name."""
    print(f"\n{title}", flush=True)
    directory = launch_job(job, parameters, quiet=True)
    result = directory.read_result()
    for line in (result.verdict, *(result.causes if exit_code else ()), directory.report_file):
        print(f"   {line}", flush=True)
    if result.exit_code != exit_code:
        raise OpsError(f"The demo stopped: {job} exited {result.exit_code} instead of {exit_code}.")
    return result.run
