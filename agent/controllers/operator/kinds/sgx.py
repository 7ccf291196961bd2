"""Software Guard Extensions."""

from typing import Annotated

from msgspec import Meta

from agent.controllers.operator.kinds.parts import (
    CREATE,
    INIT_SELINUX,
    NFD_SOURCES,
    flag,
    read_only,
    writable,
)
from agent.controllers.operator.model import (
    Count,
    Flag,
    InitContainer,
    PluginKind,
    Pod,
    SpecWithInit,
)


class SgxSpec(SpecWithInit, frozen=True):
    enclave_limit: Annotated[Count, Meta(description="Users of /dev/sgx_enclave. Unset: 1.")] = 1
    provision_limit: Annotated[Count, Meta(description="Users of /dev/sgx_provision.")] = 1
    dcap_infra_resources: Annotated[bool, Meta(description="Deprecated: DCAP's resources.")] = False


def sgx_pod(spec: SgxSpec) -> Pod:
    return Pod(
        cpu=("40m", "100m"),
        memory=("15Mi", "30Mi"),
        flags=[
            *flag("-enclave-limit", spec.enclave_limit),
            *flag("-provision-limit", spec.provision_limit),
            *([Flag(("-dcap-infra-resources",), "0.34.0")] if spec.dcap_infra_resources else ()),
        ],
        env=(),
        volumes=[
            read_only("sgx-enclave", "/dev/sgx_enclave", "CharDevice"),
            read_only("sgx-provision", "/dev/sgx_provision", "CharDevice"),
            writable("cdipath", "/var/run/cdi", CREATE),
        ],
        init=InitContainer(
            name="intel-sgx-initcontainer",
            security=INIT_SELINUX,
            volumes=[writable("nfd-features", NFD_SOURCES, CREATE)],
        ),
    )


SGX = PluginKind(name="sgx", spec=SgxSpec, pod=sgx_pod, init_image="intel-sgx-initcontainer")
