// Preloaded into wrk and h2load, neither of which tells of each TLS handshake that it makes.
//
// Each handshake adds a line to the file that HANDSHAKES_FILE names. If HANDSHAKES_FULL is set,
// the session that wrk would carry over to its next connection is forgotten.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>

static void record(SSL *ssl) {
    static FILE *file;  // flushed when the program exits
    if (!file && !(file = fopen(getenv("HANDSHAKES_FILE"), "a"))) abort();

    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    X509 *certificate = SSL_get0_peer_certificate(ssl);
    if (certificate) X509_digest(certificate, EVP_sha256(), digest, &length);

    fprintf(file, "%s %s %s %s ", SSL_session_reused(ssl) ? "resumed" : "full",
            SSL_get_version(ssl), OBJ_nid2sn(SSL_get_negotiated_group(ssl)),
            SSL_get_cipher_name(ssl));
    for (unsigned i = 0; i < length; i++) fprintf(file, "%02x", digest[i]);
    fputc('\n', file);
}

// wrk shakes hands with SSL_connect, and h2load with SSL_do_handshake, which the former may call.
static int shake(int (*original)(SSL *), SSL *ssl) {
    static int depth;
    depth++;
    int result = original(ssl);
    if (--depth == 0 && result == 1) record(ssl);
    return result;
}

int SSL_connect(SSL *ssl) {
    static int (*original)(SSL *);
    if (!original) original = dlsym(RTLD_NEXT, "SSL_connect");
    return shake(original, ssl);
}

int SSL_do_handshake(SSL *ssl) {
    static int (*original)(SSL *);
    if (!original) original = dlsym(RTLD_NEXT, "SSL_do_handshake");
    return shake(original, ssl);
}

// wrk calls this between one connection and the next.
int SSL_clear(SSL *ssl) {
    static int (*original)(SSL *);
    if (!original) original = dlsym(RTLD_NEXT, "SSL_clear");
    if (getenv("HANDSHAKES_FULL")) SSL_set_session(ssl, NULL);
    return original(ssl);
}
