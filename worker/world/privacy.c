/* Whether a program's own connections, which Rumor cannot encrypt, may leave the machine. */
#include "common/ip.h"
#include "worker/link/private_network.h"
#include "worker/world/internal.h"

uint64_t rumor_world_machine(const rumor_world *world)
{
    return world->contact.machine;
}

rumor_status rumor_world_check_private(const rumor_world *world, const char *address,
                                       const char *interfaces, int uses_nccl, rumor_error *err)
{
    if (world->contact.forces_tls) {
        return rumor_fail(err, RUMOR_PRECONDITION, "the job's network.routes is tls");
    }
    if (world->contact.is_private) {
        return RUMOR_OK;
    }
    rumor_ip ip;
    if (!rumor_ip_parse(address, &ip) || !rumor_ip_is_private(&ip)) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "%.100s is not an address of its own on a private network; "
                          "RUMOR_ADVERTISE can name one",
                          rumor_world_host(world));
    }
    if (interfaces && !rumor_own_interfaces_are_private(interfaces, NULL)) {
        return rumor_fail(err, RUMOR_PRECONDITION, "it is told to use a public interface");
    }
    if (uses_nccl && !rumor_nccl_stays_private()) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "NCCL may pick a public interface; NCCL_SOCKET_IFNAME can name a private "
                          "one");
    }
    return RUMOR_OK;
}
