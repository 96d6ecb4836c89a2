// Once the file in GSO_FAILS_WITH exists, batches fail as on a device that cannot checksum them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
    struct msghdr *header = (struct msghdr *)message;
    for (struct cmsghdr *c = CMSG_FIRSTHDR(header); c; c = CMSG_NXTHDR(header, c)) {
        int is_batch = c->cmsg_level == SOL_UDP && c->cmsg_type == UDP_SEGMENT;
        if (is_batch && access(getenv("GSO_FAILS_WITH"), F_OK) == 0) {
            errno = EIO;
            return -1;
        }
    }
    ssize_t (*real)(int, const struct msghdr *, int) = dlsym(RTLD_NEXT, "sendmsg");
    return real(socket, message, flags);
}
