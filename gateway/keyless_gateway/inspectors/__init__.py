"""Inspectors turn a request's bytes into facts, and read or rewrite its response. No I/O."""

from keyless_gateway.inspectors.aws import AWS_CALLS
from keyless_gateway.inspectors.graphql import GRAPHQL
from keyless_gateway.inspectors.lfs import LFS
from keyless_gateway.inspectors.links import LINKS
from keyless_gateway.inspectors.placeholders import BODY_SEARCH
from keyless_gateway.inspectors.seam import Inspector
from keyless_gateway.inspectors.tokens import TOKENS
from keyless_gateway.inspectors.withheld import WITHHELD

INSPECTORS: tuple[Inspector, ...] = (AWS_CALLS, BODY_SEARCH, LFS, GRAPHQL, TOKENS, WITHHELD, LINKS)
