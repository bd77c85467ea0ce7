/* A pair for each peer on this machine; see transport.h. */
#include "worker/transport/shm/transport.h"

#include <stdlib.h>

#include "worker/transport/shm/pair.h"

typedef struct {
    const rumor_transport_options *options;
    const Rumor__V1__Assignment *assignment;
    rumor_pair **pairs; /* by slot; NULL for a peer that it does not reach */
    size_t count;
} shm_transport;

static rumor_status shm_create(const rumor_transport_options *options, void **self,
                               rumor_error *err)
{
    shm_transport *shm = *self = malloc(sizeof *shm);
    if (!shm) {
        return rumor_fail_memory(err, "the shared-memory transport");
    }
    *shm = (shm_transport){.options = options};
    return RUMOR_OK;
}

static void shm_close(void *self)
{
    shm_transport *shm = self;
    for (size_t slot = 0; slot < shm->count; slot++) {
        rumor_pair_destroy(shm->pairs[slot]);
    }
    free((void *)shm->pairs);
    *shm = (shm_transport){.options = shm->options};
}

static void shm_destroy(void *self)
{
    if (self) {
        shm_close(self);
    }
    free(self);
}

static bool shm_reaches(void *self, const Rumor__V1__Peer *peer)
{
    const shm_transport *shm = self;
    return rumor_shares_machine(shm->options, peer);
}

static rumor_status shm_open_epoch(void *self, const rumor_transport_epoch *epoch, rumor_error *err)
{
    shm_transport *shm = self;
    shm->pairs = (rumor_pair **)calloc(epoch->assignment->n_peers + 1, sizeof(rumor_pair *));
    if (!shm->pairs) {
        return rumor_fail_memory(err, "the peers on this machine");
    }
    shm->assignment = epoch->assignment;
    shm->count = epoch->assignment->n_peers;
    size_t peers = 0;
    for (size_t slot = 0; slot < shm->count; slot++) {
        peers += epoch->carries[slot];
    }
    for (size_t slot = 0; slot < shm->count; slot++) {
        if (epoch->carries[slot]) {
            shm->pairs[slot] = rumor_pair_create(shm->options->poller, epoch, slot, peers);
            RUMOR_TRY(shm->pairs[slot] ? RUMOR_OK : rumor_fail_memory(err, "a peer's rings"));
        }
    }
    return RUMOR_OK;
}

static bool shm_has_connected(void *self, size_t slot)
{
    const shm_transport *shm = self;
    return shm->pairs[slot] && rumor_pair_get_phase(shm->pairs[slot]) == RUMOR_PAIR_SHARING;
}

static void shm_start(void *self, rumor_operation *operations, size_t count)
{
    shm_transport *shm = self;
    for (size_t i = 0; i < count; i++) {
        rumor_pair_start(shm->pairs[operations[i].slot], &operations[i]);
    }
}

static rumor_status advance_pair(const shm_transport *shm, size_t slot,
                                 rumor_transport_report *report, rumor_error *err)
{
    const Rumor__V1__Peer *peer = shm->assignment->peers[slot];
    rumor_status status = rumor_pair_advance(shm->pairs[slot], err);
    if (status == RUMOR_IO) {
        report->peer = (int32_t)peer->rank;
        return rumor_fail_within(err, status, "lost rank %u at %s", peer->rank, peer->address);
    }
    if (rumor_pair_get_phase(shm->pairs[slot]) == RUMOR_PAIR_AGREEING) {
        report->peer = (int32_t)peer->rank;
        report->up = false;
    }
    return status;
}

static rumor_status shm_advance(void *self, rumor_transport_report *report, rumor_error *err)
{
    const shm_transport *shm = self;
    report->up = true;
    for (size_t slot = 0; slot < shm->count; slot++) {
        RUMOR_TRY(shm->pairs[slot] ? advance_pair(shm, slot, report, err) : RUMOR_OK);
    }
    return RUMOR_OK;
}

static int64_t shm_longest_sleep_us(void *self)
{
    const shm_transport *shm = self;
    for (size_t slot = 0; slot < shm->count; slot++) {
        if (shm->pairs[slot] && !rumor_pair_may_sleep(shm->pairs[slot])) {
            return 0;
        }
    }
    return INT64_MAX;
}

static rumor_route_speed shm_speed(void *self, size_t slot)
{
    const shm_transport *shm = self;
    return (rumor_route_speed){.bytes_per_second = rumor_pair_bytes_per_second(shm->pairs[slot])};
}

const rumor_transport rumor_shm_transport = {
    .name = "shared memory",
    .route = RUMOR__V1__PEER_ROUTE__PEER_ROUTE_SHM,
    .concurrent = true,
    .create = shm_create,
    .destroy = shm_destroy,
    .open = shm_open_epoch,
    .close = shm_close,
    .start = shm_start,
    .advance = shm_advance,
    .reaches = shm_reaches,
    .has_connected = shm_has_connected,
    .longest_sleep_us = shm_longest_sleep_us,
    .speed = shm_speed,
};
