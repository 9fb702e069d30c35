"""Generates one Eagle record at a time. Every name is synthetic, and no record names a person."""

import random
from collections import defaultdict
from datetime import UTC, datetime
from itertools import count
from typing import Any

from opslib.model.values import Record

MIN_TIMESTAMP = int(datetime(2017, 1, 1, tzinfo=UTC).timestamp())
MAX_TIMESTAMP = int(datetime(2025, 10, 1, tzinfo=UTC).timestamp())
DAY_SECONDS = 86_400

TOWN_PREFIXES = (
    "Amber",
    "Brindle",
    "Cinder",
    "Fenn",
    "Hush",
    "Marrow",
    "Quill",
    "Sedge",
    "Tarn",
    "Wren",
)
TOWN_SUFFIXES = (
    "brook",
    "crest",
    "fell",
    "hollow",
    "loft",
    "mere",
    "moss",
    "vale",
    "water",
    "wick",
)
FACILITY_SECTORS = {
    "Copper Mine": "Mines",
    "Quarry": "Mines",
    "Wind Farm": "Energy-Electricity",
    "Transmission Line": "Energy-Electricity",
    "Gas Pipeline": "Energy-Petroleum & Natural Gas",
    "Marine Terminal": "Transportation",
    "Reservoir": "Water Management",
}
REGIONS = ("Cariboo", "Kootenay", "Lower Mainland", "Okanagan", "Omineca", "Peace", "Skeena")
TOPICS = (
    *("air quality", "caribou habitat", "fish passage", "groundwater", "noise", "road traffic"),
    *("site closure", "slope stability", "tailings storage", "wetlands"),
)
LIST_NAMES = {
    "doctype": ("Letter", "Report", "Order", "Meeting Notes", "Management Plan"),
    "label": ("Application Review", "Amendment", "Certificate", "Compliance"),
    "projectPhase": ("Early Engagement", "Effects Assessment", "Post Decision"),
    "author": ("Proponent", "Assessment Office", "Public"),
    "eaDecisions": ("In Progress", "Certificate Issued", "Withdrawn"),
    "ceaaInvolvements": ("None", "Substituted", "Coordinated"),
}
SENTENCES = tuple(
    template.format(topic)
    for topic in TOPICS
    for template in (
        "The study of {} covers one season only, and should be repeated over a full year.",
        "Please explain how effects on {} will be monitored once construction has ended.",
        "The plan for {} seems sound, provided that its results are published each spring.",
        "Residents downstream have asked about {} before and are still waiting for an answer.",
    )
)


class RecordFactory:
    """Creates published records from one seed. Create List items and organizations first."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._serial = count(1)
        self._ids: dict[str, list[str]] = defaultdict(list)  # by type, for later references

    def create_list_item(self, number: int) -> Record:
        cycle, position = divmod(number, len(LIST_NAMES))
        kind, names = list(LIST_NAMES.items())[position]
        name = names[cycle] if cycle < len(names) else f"{names[0]} {cycle}"
        item = self._create_record(
            "List", name=name, type=kind, legislation=2018, listOrder=number + 1
        )
        self._ids[kind].append(item["_id"])
        return item

    def create_organization(self, number: int) -> Record:
        town = self._generate_town()
        organization = self._create_record(
            "Organization",
            name=f"{town} {self.random.choice(('Energy', 'Minerals', 'Resources'))} Ltd.",
            companyType="Proponent/Certificate Holder",
            description="An invented company.",
            address1=f"{number + 1} Example Road",
            address2="",
            postal="X0X 0X0",
            city=town,
            province="BC",
            country="Canada",
            parentCompany=None,
            **self._generate_dates("dateAdded", "dateUpdated"),
        )
        self._ids["organization"].append(organization["_id"])
        return organization

    def create_project(self) -> Record:
        year = self.random.choice((2002, 2018))
        block = self._generate_site() | {
            "legislation": f"{year} Environmental Assessment Act",
            "legislationYear": year,
            "proponent": self._choose_reference("organization"),
            "currentPhaseName": self._choose_reference("projectPhase"),
            "eacDecision": self._choose_reference("eaDecisions"),
            "CEAAInvolvement": self._choose_reference("ceaaInvolvements"),
            **self._generate_dates("dateAdded", "dateUpdated"),
        }
        return self._create_record(
            "Project",
            currentLegislationYear=f"legislation_{year}",
            legislationYearList=[year],
            pins=[self._choose_reference("organization")],
            pinsRead=["public", "staff", "sysadmin"],
            featuredDocuments=[],
            projectCAC=False,
            **{f"legislation_{year}": block},
        )

    def create_notification(self) -> Record:
        return self._create_record(
            "ProjectNotification",
            **self._generate_site(),
            subType="Expansion",
            proponent=f"{self._generate_town()} Aggregates",
            nature="New Construction",
            trigger="Area of disturbance",
            decision="In Progress",
            decisionDate=None,
            associatedProjectId=None,
            pcp="none",
            isMet=False,
            metURL="",
            **self._generate_dates("notificationReceivedDate"),
        )

    def create_document(self, parent: Record, number: int) -> Record:
        kind, topic = self.random.choice(LIST_NAMES["doctype"]), self.random.choice(TOPICS)
        file_name = f"{kind} {number + 1}.pdf"
        is_under_project = parent["_schemaName"] == "Project"
        return self._create_record(
            "Document",
            project=parent["_id"],
            displayName=f"{kind} {number + 1} on {topic}",
            description=f"{kind} about {topic}, filed during the assessment.",
            documentFileName=file_name,
            internalOriginalName=file_name,
            internalURL=f"synthetic/{parent['_id']}/{number + 1}.pdf",
            internalExt="pdf",
            internalMime="application/pdf",
            internalSize=str(self.random.getrandbits(23)),
            passedAVCheck=True,
            documentSource="PROJECT" if is_under_project else "PROJECT-NOTIFICATION",
            documentAuthor="",
            documentAuthorType=self._choose_reference("author"),
            type=self._choose_reference("doctype"),
            milestone=self._choose_reference("label"),
            projectPhase=self._choose_reference("projectPhase"),
            eaoStatus="Published",
            legislation=2018,
            isFeatured=False,
            **self._generate_dates("dateUploaded", "datePosted", "_updatedDate"),
        )

    def create_update_image(self, update: Record, number: int) -> Record:
        file_name = f"site-{number + 1}.png"
        return self._create_record(
            "Document",
            project=update["project"],
            displayName=file_name,
            documentFileName=file_name,
            internalURL=f"synthetic/{update['project']}/{file_name}",
            internalExt="png",
            internalMime="image/png",
            internalSize=str(self.random.getrandbits(20)),
            documentSource="UPDATE",
            eaoStatus="Published",
            **self._generate_dates("dateUploaded", "datePosted", "_updatedDate"),
        )

    def create_period(self, parent: Record) -> Record:
        topic = self.random.choice(TOPICS)
        return self._create_record(
            "CommentPeriod",
            project=parent["_id"],
            informationLabel=f"Draft study of {topic}",
            instructions=f"Comment on the draft study of {topic}.",
            additionalText="",
            commentTip="Say which section your comment is about.",
            milestone=self._choose_reference("label"),
            isPublished=True,
            isMet=False,
            metURL="",
            openHouses=[],
            relatedDocuments=[],
            **self._generate_dates("dateAdded", "dateStarted", "dateCompleted", "dateUpdated"),
        )

    def create_comment(self, period: Record, number: int) -> Record:
        return self._create_record(
            "Comment",
            period=period["_id"],
            commentId=number + 1,
            author=f"Commenter {number + 1}",
            isAnonymous=self.random.random() < 0.4,
            comment=self._generate_text(self.random.randint(2, 14)),
            location=self._generate_town(),
            eaoStatus="Published",
            submittedCAC=False,
            documents=[],
            **self._generate_dates("dateAdded", "dateUpdated"),
        )

    def create_update(self, parent: Record | None, *, legacy: bool = False) -> Record:
        """A legacy Update predates access lists and statuses, and has neither."""
        update = self._create_record(
            "RecentActivity",
            project=parent["_id"] if parent else None,
            headline=f"New study of {self.random.choice(TOPICS)} posted",
            content=self._generate_text(3),
            type="News",
            active=True,
            pinned=False,
            pcp=None,
            **self._generate_dates("dateAdded", "dateUpdated"),
        )
        if legacy:
            del update["read"]
            return update
        date_added = update["dateAdded"]
        return update | {"status": "published", "publishDate": date_added, "notifiedAt": date_added}

    def _create_record(self, schema_name: str, /, **fields: Any) -> Record:
        # The "ab" keeps an id from parsing as a number, and the serial keeps it unique.
        prefix = self.random.randrange(MIN_TIMESTAMP, MAX_TIMESTAMP)
        return {
            "_id": f"{prefix:08x}ab{next(self._serial):014x}",
            "_schemaName": schema_name,
            **fields,
            "read": ["public", "staff", "sysadmin"],
            "write": ["staff", "sysadmin"],
            "delete": ["staff", "sysadmin"],
        }

    def _generate_site(self) -> Record:
        town, (facility, sector) = (
            self._generate_town(),
            self.random.choice(list(FACILITY_SECTORS.items())),
        )
        longitude, latitude = self.random.uniform(-128, -120), self.random.uniform(50, 58)
        return {
            "name": f"{town} {facility}",
            "description": f"An invented {facility.lower()} near {town}.",
            "type": sector,
            "region": self.random.choice(REGIONS),
            "location": f"Near {town}",
            "centroid": [round(longitude, 4), round(latitude, 4)],
        }

    def _generate_dates(self, *names: str) -> dict[str, str]:
        """Return one date for each name, in order and ten days apart."""
        first = self.random.randrange(MIN_TIMESTAMP, MAX_TIMESTAMP)
        return {
            name: _format_seconds(first + step * 10 * DAY_SECONDS)
            for step, name in enumerate(names)
        }

    def _generate_town(self) -> str:
        return self.random.choice(TOWN_PREFIXES) + self.random.choice(TOWN_SUFFIXES)

    def _generate_text(self, sentence_count: int) -> str:
        return " ".join(self.random.choices(SENTENCES, k=sentence_count))

    def _choose_reference(self, kind: str) -> str | None:
        return self.random.choice(self._ids[kind]) if self._ids[kind] else None


def _format_seconds(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", ".000Z")
