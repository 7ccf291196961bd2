/* Stands in for the drivers' partial reconfiguration ioctl. Preload it; other requests pass on.
 *
 * Beside an FME's device node lies a directory <node>.hardware:
 *   port-<index>  a link to that port's afu_id
 *   loads         gains a line for each request: its number, the port's index and the payload's size
 *   hold          while this exists, a load does not end
 *
 * A payload is the AFU ID that the port comes to report, or "fail <errno> <OPAE status>".
 */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <linux/fpga-dfl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OPAE_PORT_PR 0xB580

struct opae_port_pr {
    struct dfl_fpga_fme_port_pr common;
    __u64 status;
};

static int fail(int code) {
    errno = code;
    return -1;
}

static int load(int fme, unsigned long number, struct opae_port_pr *request) {
    struct dfl_fpga_fme_port_pr *common = &request->common;
    char link[64], node[PATH_MAX] = {0}, path[PATH_MAX + 64], payload[64] = {0};
    int opae = number == OPAE_PORT_PR, code, status;
    FILE *file;

    if (common->argsz != (opae ? sizeof *request : sizeof *common) || common->flags)
        return fail(EINVAL);
    snprintf(link, sizeof link, "/proc/self/fd/%d", fme);
    if (readlink(link, node, sizeof node - 1) < 0)
        return -1;

    snprintf(path, sizeof path, "%s.hardware/loads", node);
    if (!(file = fopen(path, "a")))
        return fail(ENOTTY);
    fprintf(file, "%lu %u %u\n", number, common->port_id, common->buffer_size);
    fclose(file);

    snprintf(path, sizeof path, "%s.hardware/hold", node);
    while (access(path, F_OK) == 0)
        usleep(5000);

    snprintf(payload, sizeof payload, "%.*s", (int)common->buffer_size,
             (char *)(uintptr_t)common->buffer_address);
    if (sscanf(payload, "fail %d %d", &code, &status) == 2) {
        if (opae)
            request->status = status;
        return fail(code);
    }
    snprintf(path, sizeof path, "%s.hardware/port-%u", node, common->port_id);
    if (access(path, F_OK) || !(file = fopen(path, "w")))
        return fail(EINVAL);
    fprintf(file, "%.32s\n", payload);
    return fclose(file);
}

int ioctl(int descriptor, unsigned long number, ...) {
    va_list arguments;
    va_start(arguments, number);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (number == DFL_FPGA_FME_PORT_PR || number == OPAE_PORT_PR)
        return load(descriptor, number, argument);
    return syscall(SYS_ioctl, descriptor, number, argument);
}
