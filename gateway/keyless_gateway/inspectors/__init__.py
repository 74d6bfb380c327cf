"""Inspectors turn a request's bytes into facts, and read or rewrite its response. No I/O."""

from keyless_gateway.inspectors.aws import AWS_CALLS
from keyless_gateway.inspectors.contents import CONTENTS
from keyless_gateway.inspectors.graphql import GRAPHQL, GRAPHQL_MUTATIONS
from keyless_gateway.inspectors.lfs import LFS
from keyless_gateway.inspectors.links import LINKS
from keyless_gateway.inspectors.models import MODEL_CALLS
from keyless_gateway.inspectors.placeholders import BODY_SEARCH
from keyless_gateway.inspectors.push import GIT_PUSH
from keyless_gateway.inspectors.seam import Inspector
from keyless_gateway.inspectors.tokens import TOKENS
from keyless_gateway.inspectors.tools import MCP_TOOLS
from keyless_gateway.inspectors.withheld import WITHHELD

INSPECTORS: tuple[Inspector, ...] = (
    MODEL_CALLS,
    AWS_CALLS,
    BODY_SEARCH,
    LFS,
    GRAPHQL,
    GRAPHQL_MUTATIONS,
    MCP_TOOLS,
    GIT_PUSH,
    CONTENTS,
    TOKENS,
    WITHHELD,
    LINKS,
)
