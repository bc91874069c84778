/* `tutti` becomes its command, so it is that process which speaks up at its exit, if neither it nor
 * any of its descendants has made a context. */
#include "mpi/notice.h"

#include "utils/launcher.h"

#include <dlfcn.h>
#include <stdarg.h>

static const char *notice_reason = "the command made no use of MPI, torch.distributed or NCCL "
                                   "through a shared library";

void notice_give(const char *format, ...)
{
    char    reason[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof(reason), format, arguments);
    va_end(arguments);
    if (tutti_launcher_speaks())
        fprintf(stderr, TUTTI_NOTHING_SERVED "%s\n", reason);
    tutti_launcher_note();
}

void notice_suspect(const char *reason)
{
    notice_reason = reason;
}

/* After a failure, the command's own message is the one to read. */
static void notice_at_exit(int status, void *unused)
{
    (void)unused;
    if (status != 0 || tutti_launcher_pid() != getpid() || !tutti_launcher_lacks_note())
        return;
    if (dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD))
        notice_give("the script made no process group of gloo or nccl, or its Python lacks the "
                    "package tutti-torch");
    else
        notice_give("%s", notice_reason);
}

__attribute__((constructor)) static void notice_start(void)
{
    on_exit(notice_at_exit, NULL);
}
