// Sends requests at a fixed rate, and prints the microseconds that each took, one on a line.
//
//     paced PORT RATE SECONDS CONNECTIONS BODY_SIZE REQUEST
//
// A request's time runs from when it was due, even if it had to wait for a free connection. A
// stall therefore counts against every request that it delays, as it would for real clients.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define PATIENCE 5.0  // seconds without any reply
#define EVENTS 64

struct connection {
    int fd;
    long request;  // the number of the one in flight
    size_t length;
    char reply[4096];
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static struct connection *dial(int port, int poller) {
    struct connection *c = calloc(1, sizeof *c);
    struct sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    c->fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(c->fd, (struct sockaddr *)&to, sizeof to)) err(1, "connect");
    setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    epoll_ctl(poller, EPOLL_CTL_ADD, c->fd, &(struct epoll_event){EPOLLIN, {.ptr = c}});
    return c;
}

// Reads what has come, and says whether the reply is now whole.
static int receive(struct connection *c, size_t body_size) {
    ssize_t count = read(c->fd, c->reply + c->length, sizeof c->reply - c->length);
    if (count <= 0) errx(1, "a connection was closed");
    c->length += count;
    char *end = memmem(c->reply, c->length, "\r\n\r\n", 4);
    if (!end) return 0;
    if (memcmp(c->reply, "HTTP/1.1 200", 12)) errx(1, "a reply began %.12s", c->reply);
    size_t whole = end + 4 - c->reply + body_size;
    if (c->length > whole) errx(1, "a reply was too long");
    return c->length == whole;
}

int main(int argc, char **argv) {
    if (argc != 7) errx(2, "usage: paced PORT RATE SECONDS CONNECTIONS BODY_SIZE REQUEST");
    double gap = 1 / atof(argv[2]);
    long total = atof(argv[3]) / gap, sent = 0, answered = 0;
    int connections = atoi(argv[4]), poller = epoll_create1(0);
    size_t body_size = atoi(argv[5]);
    char *request = argv[6];
    ssize_t size = strlen(request);
    double *waits = calloc(total, sizeof *waits);

    // The free connections are a stack, so that only as many are used as the load needs.
    struct connection **free_ones = calloc(connections, sizeof *free_ones);
    int free_count = 0;
    while (free_count < connections) free_ones[free_count++] = dial(atoi(argv[1]), poller);
    prctl(PR_SET_TIMERSLACK, 1);
    usleep(50000);  // while the proxy accepts them

    double start = now();
    while (answered < total) {
        while (sent < total && free_count && start + sent * gap <= now()) {
            struct connection *c = free_ones[--free_count];
            c->request = sent++;
            c->length = 0;
            if (write(c->fd, request, size) != size) err(1, "write");
        }
        int can_send = sent < total && free_count;
        double pause = can_send ? start + sent * gap - now() : PATIENCE;
        if (pause < 0) pause = 0;
        struct timespec timeout = {pause, (pause - (long)pause) * 1e9};
        struct epoll_event events[EVENTS];
        int ready = epoll_pwait2(poller, events, EVENTS, &timeout, NULL);
        if (ready < 0) err(1, "epoll_pwait2");
        if (!ready && !can_send) errx(1, "%ld requests were never answered", sent - answered);
        for (int i = 0; i < ready; i++) {
            struct connection *c = events[i].data.ptr;
            if (!receive(c, body_size)) continue;
            waits[answered++] = now() - (start + c->request * gap);
            free_ones[free_count++] = c;
        }
    }
    for (long i = 0; i < total; i++) printf("%.0f\n", waits[i] * 1e6);
}
