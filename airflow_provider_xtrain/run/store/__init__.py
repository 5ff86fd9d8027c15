"""Storage behind one small interface: S3, a folder, or any fsspec filesystem."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .base import Source, Store
from .folder import FolderStore

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

__all__ = ["Access", "Source", "Store"]


@dataclass(frozen=True)
class Access:
    """How this process reaches storage."""

    s3_client: Callable[[], S3Client] | None = None
    """Gives the client for each request, so that credentials can be renewed. By default, boto3's own chain does."""

    outage_timeout: float = 300.0
    """Seconds for which an outage is waited out."""

    renew_s3_client: Callable[[], None] | None = None
    """Makes `s3_client` give a new client next time. It is called when credentials are missing or have expired."""

    def open(self, uri: str) -> Store:
        """The store rooted at a URI that `clean_uri` has normalised."""
        if uri.startswith("s3://"):
            from .s3 import S3Store
            from .s3_client import default_client

            renew = self.renew_s3_client or default_client.cache_clear
            return S3Store(uri, self.s3_client or default_client, self.outage_timeout, renew)
        if "://" in uri:
            from .filesystem import FsspecStore

            return FsspecStore(uri)
        return FolderStore(uri)
