/* What answers each verb and path. */
#ifndef RUMOR_COORDINATOR_HTTP_ROUTES_H
#define RUMOR_COORDINATOR_HTTP_ROUTES_H

#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"
#include "coordinator/http/assets.h"

#define RUMOR_CONNECT_PREFIX "/rumor.v1.Coordinator/"

typedef enum {
    RUMOR_ROUTE_REST,
    RUMOR_ROUTE_CONNECT,
    RUMOR_ROUTE_ASSET,
    RUMOR_ROUTE_HEALTH,
    RUMOR_ROUTE_PROMETHEUS,
    RUMOR_ROUTE_OPENAPI,
} rumor_route_kind;

typedef struct {
    const char *verb;
    const char *path;   /* `{name}` is the request's field of that name */
    const char *method; /* of rumor.v1.Coordinator, for REST */
    const char *summary;
    rumor_route_kind kind;
    bool has_body;    /* the request is the body; otherwise it is the query */
    bool creates;     /* success is 201 */
    bool draws_plans; /* takes ?format= */
    bool is_table;    /* takes ?format=csv */
    bool is_manifest; /* answers with Kubernetes' own JSON */
} rumor_route;

extern const rumor_route rumor_routes[];
extern const size_t rumor_route_count;

typedef struct {
    const rumor_route *route;
    const ProtobufCMethodDescriptor *method; /* for REST and Connect */
    const rumor_asset *asset;
    char *name;
    char allowed[32]; /* the path's verbs, when only the verb is wrong */
} rumor_match;

const ProtobufCMethodDescriptor *rumor_rpc_named(const char *name);

rumor_status rumor_route_match(rumor_arena *arena, const char *verb, const char *path,
                               rumor_match *match, rumor_error *err);

#endif
