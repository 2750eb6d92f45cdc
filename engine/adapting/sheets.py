"""The labels that a new run is given: from sheets, and from the run that it succeeds."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.datasets.columns import AUDIT_COLUMN
from fastecb.data_pipeline.datasets.listing import NO_LABEL, left_out
from fastecb.data_pipeline.datasets.sheet import CARRIED_COLUMN, read_sheet
from fastecb.data_pipeline.datasets.text import encoded
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reduced import file_digest
from fastecb.data_pipeline.workers import prefetch, usable_cores
from fastecb.engine.config.schema import Config, with_values
from fastecb.engine.inference.labelled import held_out
from fastecb.engine.inference.unfinished import record_of
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.ledger import Drawn, merged, read_ledger
from fastecb.engine.runs.task import list_task, locator_of
from fastecb.engine.text_formats import as_csv


class Labels:
    """Those to train on, by name, and those that are held out, by digest. Later ones correct earlier ones."""

    def __init__(self, config: Config, observer: Observer) -> None:
        splits = list_task(with_values(config, {"data.labels": None}))
        self._listing, self._locator, self._observer = splits.listing, splits.locator, observer
        listing = self._listing
        self._given = {entry.name: entry.label for entry in (*listing.labeled_target, *listing.validation)}
        self._target = self._given | {entry.name: entry.label for entry in listing.unlabeled}
        self._learn: dict[str, str] = {}
        self._earlier_images: set[int] = set()
        self.held_out: dict[int, Drawn] = {}

    def carry(self, earlier: RunFolder) -> None:
        """An image is known by its content, in the new target or else where it lay."""
        data, record, classes = earlier.config().data, record_of(earlier), self._listing.classes
        self._earlier_images = set(record.digest_of("labeled_target", "unlabeled").values())
        locator, lost = locator_of(data), []
        tested = {entry.name for entry in self._listing.test} - self._target.keys()

        def place(name: str, digest: int) -> str | None:
            if digest in self._names_by_digest:
                return self._names_by_digest[digest]
            paths = (self._locator.image(name), locator.image(name))
            return next((self._locator.name_under(p) for p in paths if _digest_of(p) == digest), None)

        for name, label, digest in zip(*record.sets["labeled_target"], strict=True):
            now = place(name, digest)
            if now is None or record.classes[label] not in classes:
                lost.append(name)
            elif now not in self._given and now not in tested:
                own = self._target.get(now, NO_LABEL)
                self._learn[now] = record.classes[label] if own == NO_LABEL else classes[own]
        for row in held_out(earlier, data, tuple(record.classes)).values():
            self.held_out[row.digest] = row._replace(name=place(row.name, row.digest) or row.name)
        # With no audit, the validation images that this run would not see can still compare the two models.
        for name, label, digest in zip(*record.sets["validation"], strict=True) if not self.held_out else ():
            if (now := place(name, digest)) and digest not in self._names_by_digest:
                self.held_out[digest] = Drawn(now, digest, "calibration", record.classes[label])
        for note in left_out(f"labelled images of {earlier.path} that are gone, or of no class now", lost):
            self._observer.warn(note)

    def recall(self, planned: RunFolder, *, with_table: bool) -> None:
        """What the run was planned with."""
        self.held_out, table = read_ledger(planned), planned.config().data.labels
        if table and with_table:
            self.add(Path(table))
            self._earlier_images = {
                self._digest(name) or 0 for name in self._learn.keys() - self._target.keys()
            }

    def add(self, sheet: Path) -> None:
        classes = self._listing.classes
        learn, audit = read_sheet(sheet, self._listing, self._locator, self._was_earlier_target)
        self._learn |= {entry.name: classes[entry.label] for entry in learn}
        drawn, rows = {row.name: row.digest for row in self.held_out.values()}, []
        for name, label, origin in audit:
            if (digest := drawn.get(name) or _digest_of(self._locator.image(name))) is None:
                raise InputError(f"{origin}: there is no image {self._locator.image(name)}.")
            rows.append(Drawn(name, digest, "audit", classes[label]))
        self.held_out = merged(self.held_out, rows)

    def table(self) -> bytes:
        """What `data.labels` needs. Empty if that is nothing."""
        classes, audit = self._listing.classes, {k for k, row in self.held_out.items() if row.use == "audit"}
        labels = {name: classes[label] for name, label in self._given.items()} | self._learn
        withheld = {name: key for name in labels if audit and (key := self._digest(name)) and key in audit}
        for name, key in withheld.items():
            self.held_out[key] = self.held_out[key]._replace(
                name=name, label=self.held_out[key].label or labels[name]
            )
        for note in left_out("labels of an audit's images, which are never trained on", sorted(withheld)):
            self._observer.note(note)
        names = sorted({*self._learn, *withheld})
        marks = {AUDIT_COLUMN: {*withheld}, CARRIED_COLUMN: {*names} - self._target.keys()}
        marks = {header: marked for header, marked in marks.items() if marked}
        # So that a spreadsheet takes no name for a formula, and the table still moves with data.root.
        spelt = {name: name if name.startswith("/") else f"./{name}" for name in names}
        rows = [
            (spelt[name], labels[name], *("yes" if name in marked else "no" for marked in marks.values()))
            for name in names
        ]
        return encoded(as_csv(("image", "label", *marks), rows)) if rows else b""

    def _digest(self, name: str) -> int | None:
        return self._digests[name] if name in self._digests else _digest_of(self._locator.image(name))

    def _was_earlier_target(self, path: Path) -> bool:
        return _digest_of(path) in self._earlier_images

    @cached_property
    def _digests(self) -> dict[str, int | None]:
        paths = self._observer.track(map(self._locator.image, self._target), "Matching", len(self._target))
        return dict(zip(self._target, prefetch(_digest_of, paths, usable_cores(), 64), strict=True))

    @cached_property
    def _names_by_digest(self) -> dict[int | None, str]:
        return {digest: name for name, digest in reversed(self._digests.items())}


def _digest_of(path: Path) -> int | None:
    with suppress(InputError):
        return file_digest(path)
    return None


def store_labels(table: bytes, folder: RunFolder) -> Path:
    """The run keeps its own copy, so that the user's sheet may change or go."""
    path = folder.labels_file.absolute()
    if path.is_file() and path.read_bytes() == table:
        return path
    is_own = folder.config_file.exists() and folder.config().data.labels == str(path)
    if folder.has_work() and (path.exists() or not is_own):
        raise InputError(f"{folder.path} holds a run with other labels. Choose another output.")
    if path.exists() and not is_own:
        raise InputError(f"{path} would be overwritten: move it, or choose another output.")
    with replacing(path, advice="Name another place.") as scratch:
        scratch.write_bytes(table)
    return path
