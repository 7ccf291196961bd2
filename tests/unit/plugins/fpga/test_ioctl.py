"""Our request number and struct, held to the kernel's own header by a C compiler."""

import subprocess

from agent.plugins.fpga.ioctl import DFL_PORT_PR, DflPortPr, OpaePortPr
from tests.support.needs import need_programs

FIELDS = {
    "argsz": 0x01020304,
    "flags": 0x05060708,
    "port_id": 0x090A0B0C,
    "buffer_size": 0x0D0E0F10,
    "buffer_address": 0x1112131415161718,
}
PROGRAM = """
#include <linux/fpga-dfl.h>
#include <stdio.h>

int main(void) {
    static struct dfl_fpga_fme_port_pr request = {FIELDS};
    printf("%lu ", (unsigned long)DFL_FPGA_FME_PORT_PR);
    for (size_t i = 0; i < sizeof request; i++)
        printf("%02x", ((unsigned char *)&request)[i]);
}
""".replace("FIELDS", ", ".join(f".{name} = {value}" for name, value in FIELDS.items()))


def test_the_dfl_request_is_the_kernels(tmp_path):
    need_programs("gcc")
    program = tmp_path / "layout"
    subprocess.run(["gcc", "-xc", "-", "-o", program], input=PROGRAM, text=True, check=True)

    number, content = subprocess.check_output([program], text=True).split()

    assert int(number) == DFL_PORT_PR
    assert bytes(DflPortPr(**FIELDS)).hex() == content


def test_the_opae_request_adds_only_a_status():
    assert bytes(OpaePortPr(**FIELDS, status=2**64 - 1)) == bytes(DflPortPr(**FIELDS)) + b"\xff" * 8
