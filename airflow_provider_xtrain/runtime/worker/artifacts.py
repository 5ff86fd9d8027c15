"""Uploads a rank's artifacts, and has the coordinator store their checksums."""

from ...checkpoint.artifacts import Contents, artifacts_path
from ...checkpoint.writer import Files, total_size, upload
from ..common.process import ACCESS
from ..coordinator.artifacts import Artifacts
from ..coordinator.messages import RankInfo
from .context import AttemptContext
from .meter import metered


class ArtifactUploader:
    def __init__(self, context: AttemptContext, rank_info: RankInfo) -> None:
        self.path = artifacts_path(context.attempt, rank_info.trial, context.stage)
        self._context = context
        self._rank_info = rank_info

    def upload(self, files: Files, also_stored: Contents | None = None) -> None:
        """Upload the files that no other rank has taken. `also_stored` is what the caller has put in `path` itself."""
        if not files and not also_stored:
            return
        call = self._context.coordinator.call
        names = call(Artifacts.claim, self._rank_info, self.path, list(files))
        if not names and not also_stored:  # the usual case for ranks that share a folder
            return
        claimed = {name: files[name] for name in names}
        store = ACCESS.open(self._context.run_uri)
        size = total_size(claimed)
        with metered(self._context, self._rank_info, "Uploading the artifacts", size, saves=False) as on_bytes:
            manifest = upload(store, self.path, claimed, on_bytes)
        contents = also_stored or Contents()
        contents.files.update(manifest)
        call(Artifacts.record, self._rank_info, self.path, contents)
