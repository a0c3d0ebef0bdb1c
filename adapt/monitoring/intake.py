"""Collect the scans of a site that have not been counted yet."""

from collections import Counter
from collections.abc import Callable
from datetime import date

from siteadapt.adaptation.monitoring.history import Batch, CountedScan, SiteHistory
from siteadapt.adaptation.monitoring.measurement import Measurement
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.loading import LoadedCase, load_case
from siteadapt.planner.data.signature import Signature, SignatureIndex, compute_signature
from siteadapt.planner.model.subject_record import identify_case
from siteadapt.planner.runtime.hashing import compute_digest

_INDEX_SIZE = 64  # signatures; an index is immutable, so only the last one is rebuilt


class BatchCollector:
    """Builds the next batch of `site`. Pass each case to `add_case`, then call `commit_batch`."""

    def __init__(self, site: SiteHistory, measure: Callable[[LoadedCase], Measurement]) -> None:
        self._site, self._measure = site, measure
        counted = [scan for batch in site.batches for scan in batch.scans]
        self._file_hashes = set(site.file_hashes)
        self._content_hashes = {scan.content_hash for scan in counted}
        self._name_counts = Counter(scan.name_hash for scan in counted)
        self._indexes = [_build_index([scan.signature for scan in counted])]
        self._scans: list[CountedScan] = []
        self._subject_hashes: set[str] = set()

    def add_case(self, case: Case, file_hash: str) -> bool:
        """Add `case` and return True, unless its scan is counted, under any name or format."""
        if file_hash in self._file_hashes:
            return False
        loaded = load_case(case, with_label=False)
        is_new = loaded.content_hash not in self._content_hashes and not any(
            index.find_matches(loaded.image) for index in self._indexes
        )
        if is_new:
            self._add_scan(loaded)
        self._file_hashes.add(file_hash)
        return is_new

    def commit_batch(self) -> None:
        """Add the batch to the site's history in memory, if it has a scan."""
        self._site.file_hashes = sorted(self._file_hashes)
        if self._scans:
            self._site.add_batch(Batch(date.today().isoformat(), tuple(self._scans)))

    def _add_scan(self, loaded: LoadedCase) -> None:
        identity = identify_case(loaded.case)
        name_hash = compute_digest(identity.name)
        # One name for two different scans shows that each batch is numbered independently.
        numbering = 0 if identity.is_stated else self._name_counts[name_hash]
        subject_hash = compute_digest([identity.subject, numbering])
        measurement = None if subject_hash in self._subject_hashes else self._measure(loaded)
        signature = compute_signature(loaded.image)
        self._scans.append(
            CountedScan(loaded.content_hash, signature, name_hash, subject_hash, measurement)
        )
        self._name_counts[name_hash] += 1
        self._subject_hashes.add(subject_hash)
        self._content_hashes.add(loaded.content_hash)
        block = (len(self._scans) - 1) // _INDEX_SIZE
        signatures = [scan.signature for scan in self._scans[block * _INDEX_SIZE :]]
        self._indexes[1 + block :] = [_build_index(signatures)]


def _build_index(signatures: list[Signature]) -> SignatureIndex[int]:
    return SignatureIndex(dict(enumerate(signatures)))
