"""Derives, from botocore's service models, the AWS operations whose responses hold a credential.

Run it after botocore is upgraded, and read the diff. With `--why` it prints the members that decided.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from botocore.loaders import Loader

TARGET = Path(__file__).parents[1] / "gateway" / "keyless_gateway" / "inspectors" / "aws_issuers.json"

# These are searched for in `Structure.Member`, for each string or blob that a response can hold.
CREDENTIAL = re.compile(
    r"(SecretAccessKey|(Access|Auth|Authorization|Bearer|Connection|Id|Participant|Refresh|Session)Token"
    r"|\.TokenValue|ActivationCode|AuthorizedUrl|EmbedUrl|\.Password|ClientSecret|KeyPair\.PrivateKey)$",
    re.I,
)
IF_SENSITIVE = re.compile(
    r"(Token|Secret(Key|Code|Value|ToAuthenticate\w+)?|Password(Data)?|Passphrase|Credentials?|AuthCode"
    r"|(Api|Private|PreShared|Stream|Mac)Key(Base64)?|KeyMaterial)$",
    re.I,
)
# A plainer member counts if the operation is named for a credential.
NAMED_FOR_ONE = re.compile(
    r"(Token|Credentials?|ApiKeys?|Password|Login|AccessDetails|(Presigned|Signed)\w*Url|(Login|Streaming|Session|Ui)Url)$",
    re.I,
)
PLAIN = re.compile(r"(Token|Secret|Password|Key|\.Value|Url)$", re.I)
BOOKKEEPING = re.compile(
    r"(Next\w*|Client|Request|Idempotency|Pagination|Continuation|Page|Lock|Task)Token$", re.I
)

# The exceptions are matched against the whole of `service:Operation:Structure.Member`.
HARMLESS = (
    # Settings that the caller supplied, in the descriptions that everyday calls return.
    r".*PendingModified\w*\.[mM]asterUserPassword",
    r"(amplify|connecthealth|datasync|dms|ds|elbv2|fsx|lexv2-models):.*",
    r"appstream:\w*DirectoryConfigs?:.*|ec2:\w*TrustProviders?:.*|glue:\w*Jobs?:.*|quicksight:\w*ImportJob:.*",
    # Only a connected cluster has an activation code, and every kubectl set-up describes its cluster.
    r"eks:(?!RegisterCluster).*",
    # Cryptography on the caller's own data, and a random string that opens nothing.
    r"(kms|payment-cryptography|payment-cryptography-data):.*|secretsmanager:GetRandomPassword:.*",
    # Made to be published: in a registry of addresses, or in a web page.
    r"ec2:\w*VerificationTokens?:.*|wafv2:\w*APIKeys?:.*",
    # Handles for a change, a device, a document or a step.
    r"(waf|waf-regional|cognito-sync|chime-sdk-identity|taxsettings|socialmessaging):.*",
    # A URL for one upload, like the URLs for one download that many services return.
    r"qapps:CreatePresignedUrl:.*",
)
MISSED = (
    # Keys under plain names.
    r"appsync:\w*ApiKeys?:ApiKey\.id|apigateway:\w*UsagePlanKeys?:.*\.value|location:\w*Key:\w*\.Key",
    r"ivs:.*:StreamKey\.value|managedblockchain:.*\.BillingToken|iam:CreateVirtualMFADevice:.*Seed",
    r"amplifybackend:.*\.ChallengeCode|workmail:AssumeImpersonationRole:.*\.Token",
    r"codebuild:(Create|Update)Webhook:.*\.secret|codepipeline:\w*Webhooks?:.*\.SecretToken",
    # A signed statement of who the caller is.
    r"sts:.*\.ContextAssertion",
    # A document that holds a VPN's keys.
    r"ec2:GetVpnConnectionDeviceSampleConfiguration:.*",
    # URLs that log their holder in.
    r"(athena|emr-serverless|glue):Get\w*Dashboard\w*:.*\.[uU]rl|devicefarm:CreateTestGridUrl:.*|evs:GetDepotUrl:.*",
    r"gameliftstreams:.*\.StreamUrl|qbusiness:CreateAnonymousWebExperienceUrl:.*",
)
_HARMLESS, _MISSED = (re.compile("|".join(patterns)) for patterns in (HARMLESS, MISSED))


def members(shapes: dict, name: str, seen: set[str]) -> Iterator[tuple[str, bool]]:
    """Each string or blob below a shape, as `Structure.Member`, and whether the model calls it sensitive."""
    if name in seen:
        return
    seen.add(name)
    for member, reference in shapes[name].get("members", {}).items():
        shape, sensitive = shapes[reference["shape"]], shapes[name].get("sensitive", False)
        while inner := shape.get("member") or shape.get("value"):  # a list or a map
            sensitive = sensitive or shape.get("sensitive", False)
            reference, shape = inner, shapes[inner["shape"]]
        if shape["type"] == "structure":
            yield from members(shapes, reference["shape"], seen)
        elif shape["type"] in ("string", "blob") and "enum" not in shape:
            yield f"{name}.{member}", sensitive or shape.get("sensitive", False)


def credentials(service: str, operation: dict, shapes: dict) -> Iterator[str]:
    name = operation["name"]
    for member, sensitive in members(shapes, operation["output"]["shape"], set()):
        whole = f"{service}:{name}:{member}"
        likely = (
            CREDENTIAL.search(member)
            or (sensitive and IF_SENSITIVE.search(member))
            or (NAMED_FOR_ONE.search(name) and PLAIN.search(member))
        )
        if _MISSED.fullmatch(whole) or (
            likely and not (BOOKKEEPING.search(member) or _HARMLESS.fullmatch(whole))
        ):
            yield member


def signing_names(loader: Loader, service: str, metadata: dict) -> set[str]:
    rules = json.dumps(loader.load_service_model(service, "endpoint-rule-set-1"))
    return {
        metadata.get("signingName") or metadata["endpointPrefix"],
        *re.findall(r'"signingName": "([^"]+)"', rules),
    }


def derive(why: bool = False) -> str:
    issuers: dict[str, dict[str, set[str]]] = {}
    for service in Loader().list_available_services("service-2"):
        loader = Loader()  # one for each, as a loader keeps all that it reads
        model = loader.load_service_model(service, "service-2")
        metadata = model["metadata"]
        for name, operation in model["operations"].items():
            if "output" in operation and (found := list(credentials(service, operation, model["shapes"]))):
                if why:
                    print(service, name, *found)
                rest = any(p.startswith("rest-") for p in metadata.get("protocols", [metadata["protocol"]]))
                routes = ["{method} {requestUri}".format(**operation["http"])] if rest else []
                for signing_name in signing_names(loader, service, metadata):
                    issuers.setdefault(signing_name.lower(), {}).setdefault(name, set()).update(routes)
    lines = (
        f'"{name}": {json.dumps(issuers[name], sort_keys=True, default=sorted)}' for name in sorted(issuers)
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    TARGET.write_text(derive(why="--why" in sys.argv))
