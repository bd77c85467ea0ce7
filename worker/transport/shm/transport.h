/* Shared memory, the route between workers on one machine. The base tells when a peer is lost. */
#ifndef RUMOR_WORKER_TRANSPORT_SHM_TRANSPORT_H
#define RUMOR_WORKER_TRANSPORT_SHM_TRANSPORT_H

#include "worker/transport/transport.h"

extern const rumor_transport rumor_shm_transport;

#endif
