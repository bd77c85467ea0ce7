/* What bench_tls.py holds Rumor's route against.
 *
 *     bench_tls RANK BYTES SECONDS HOST
 *
 * is one end of a plain TCP connection, on which rank 0 sends a buffer of BYTES again and again. It
 * meets its peer as bench_link_use does. After as long a time to warm up, rank 1 prints the bytes a
 * second that it got in SECONDS.
 *
 *     bench_tls
 *
 * prints the bytes that GnuTLS encrypts in a second of one core's time, in whole records. */
#include <arpa/inet.h>
#include <gnutls/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#include "common/clock.h"

enum { PORT = 7500, RECORD_BYTES = 16 << 10, TAG_BYTES = 16, RECORDS = 1 << 16 };

static int time_cipher(void)
{
    static uint8_t key[16];
    static uint8_t nonce[12];
    static uint8_t plain[RECORD_BYTES];
    static uint8_t sealed[RECORD_BYTES + TAG_BYTES];
    gnutls_aead_cipher_hd_t cipher = NULL;
    int result = gnutls_aead_cipher_init(&cipher, GNUTLS_CIPHER_AES_128_GCM,
                                         &(gnutls_datum_t){key, sizeof key});
    clock_t start = clock();
    for (int i = 0; i < RECORDS && result == 0; i++) {
        result = gnutls_aead_cipher_encrypt(cipher, nonce, sizeof nonce, NULL, 0, TAG_BYTES, plain,
                                            sizeof plain, sealed, &(size_t){sizeof sealed});
    }
    printf("%g\n", (double)RECORDS * RECORD_BYTES * CLOCKS_PER_SEC / (double)(clock() - start));
    gnutls_aead_cipher_deinit(cipher);
    return result != 0;
}

/* -1 if that fails. */
static int meet(bool is_sender, const char *host)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    inet_pton(AF_INET, host, &address.sin_addr);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) != 0 ||
        (!is_sender && listen(fd, 1) != 0)) {
        return -1;
    }
    printf("%s\n", host);
    fflush(stdout);
    char hosts[2][INET_ADDRSTRLEN];
    if (scanf("%15s %15s", hosts[0], hosts[1]) != 2) {
        return -1;
    }
    inet_pton(AF_INET, hosts[1], &address.sin_addr);
    if (is_sender) {
        return connect(fd, (struct sockaddr *)&address, sizeof address) == 0 ? fd : -1;
    }
    return accept(fd, NULL, NULL);
}

static double receive_for(int fd, char *buffer, size_t bytes, double seconds)
{
    double start = rumor_now_seconds();
    size_t total = 0;
    while (rumor_now_seconds() < start + seconds) {
        ssize_t got = recv(fd, buffer + total % bytes, bytes - total % bytes, 0);
        if (got <= 0) {
            return 0;
        }
        total += (size_t)got;
    }
    return (double)total / (rumor_now_seconds() - start);
}

int main(int argc, char **argv)
{
    if (argc != 5) {
        return time_cipher();
    }
    bool is_sender = strcmp(argv[1], "0") == 0;
    size_t bytes = strtoul(argv[2], NULL, 10);
    double seconds = strtod(argv[3], NULL);
    int fd = meet(is_sender, argv[4]);
    char *buffer = fd < 0 ? NULL : malloc(bytes);
    if (!buffer) {
        perror("bench_tls");
        return 1;
    }
    memset(buffer, 1, bytes);
    while (is_sender && send(fd, buffer, bytes, MSG_NOSIGNAL) > 0) {
    }
    if (!is_sender) {
        receive_for(fd, buffer, bytes, seconds);
        printf("%g\n", receive_for(fd, buffer, bytes, seconds));
    }
    free(buffer);
    return 0;
}
