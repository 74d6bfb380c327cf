import json
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
TEXT = (ROOT / "gateway" / "keyless_gateway" / "inspectors" / "aws_issuers.json").read_text()
ISSUERS = json.loads(TEXT)


def test_the_list_is_what_botocore_gives():
    derive = runpy.run_path(str(ROOT / "scripts" / "aws_issuers.py"))["derive"]
    assert derive().splitlines() == TEXT.splitlines(), "run scripts/aws_issuers.py, and read the diff"


@pytest.mark.parametrize(
    ("service", "operations"),
    [
        ("sts", "AssumeRole AssumeRoot GetSessionToken GetFederationToken GetWebIdentityToken"),
        ("iam", "CreateAccessKey CreateServiceSpecificCredential ResetServiceSpecificCredential"),
        ("ecr", "GetAuthorizationToken"),
        ("ecr-public", "GetAuthorizationToken"),
        ("redshift", "GetClusterCredentials GetClusterCredentialsWithIAM"),
        ("redshift-serverless", "GetCredentials"),
        ("eks-auth", "AssumeRoleForPodIdentity"),
        ("awsssoportal", "GetRoleCredentials"),
        ("sso-oauth", "CreateToken CreateTokenWithIAM"),
        ("cognito-identity", "GetCredentialsForIdentity GetOpenIdTokenForDeveloperIdentity"),
        ("cognito-idp", "AdminInitiateAuth"),
        ("lakeformation", "GetTemporaryGlueTableCredentials"),
        ("iot", "CreateKeysAndCertificate"),
        ("sagemaker", "CreatePresignedDomainUrl CreatePresignedNotebookInstanceUrl"),
        ("ec2", "CreateKeyPair GetPasswordData"),
        ("ssm", "StartSession CreateActivation"),
        ("apigateway", "CreateApiKey GetApiKeys GetUsagePlanKeys"),
        ("appsync", "CreateApiKey ListApiKeys"),
    ],
)
def test_calls_that_issue_credentials_are_listed(service, operations):
    assert set(operations.split()) <= set(ISSUERS[service])


@pytest.mark.parametrize(
    ("service", "operations"),
    [
        ("sts", "GetCallerIdentity GetAccessKeyInfo"),
        ("iam", "ListAccessKeys GetRole ListRoles GetLoginProfile"),
        ("s3", "GetObject PutObject ListObjectsV2 CreateMultipartUpload"),
        ("ec2", "DescribeInstances RunInstances DescribeKeyPairs"),
        ("lambda", "Invoke GetFunction ListFunctions"),
        ("ecs", "DescribeTaskDefinition RunTask"),
        ("eks", "DescribeCluster CreateCluster"),
        ("redshift", "DescribeClusters"),
        ("glue", "GetJob GetTable"),
        ("ssm", "GetParameter GetParametersByPath"),
        ("bedrock", "InvokeModel Converse ConverseStream"),
    ],
)
def test_everyday_calls_are_not(service, operations):
    assert not set(operations.split()) & set(ISSUERS[service])


def test_services_with_nothing_to_refuse_are_absent():
    everyday = "cloudformation dynamodb elasticloadbalancing kms logs rds secretsmanager sns sqs states"
    assert not set(everyday.split()) & set(ISSUERS)


def test_only_rest_operations_have_routes():
    assert ISSUERS["sts"]["AssumeRole"] == ISSUERS["ecr"]["GetAuthorizationToken"] == []
    assert ISSUERS["codeartifact"]["GetAuthorizationToken"] == ["POST /v1/authorization-token"]


@pytest.mark.parametrize("service", ["s3", "s3express"])
def test_an_operation_is_under_each_name_that_signs_it(service):
    assert ISSUERS[service]["CreateSession"] == ["GET /{Bucket}?session"]
