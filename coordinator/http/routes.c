#include "coordinator/http/routes.h"

#include <rumor/v1/coordinator.pb-c.h>
#include <stdio.h>
#include <string.h>

#include "common/macros.h"

#define REST .kind = RUMOR_ROUTE_REST

const rumor_route rumor_routes[] = {
    {"POST", "/v1/jobs", "CreateJob", "Create a job", REST, .has_body = true, .creates = true},
    {"GET", "/v1/jobs", "ListJobs", "List the jobs by name", REST},
    {"GET", "/v1/jobs/{name}", "GetJob", "Show a job", REST},
    {"PATCH", "/v1/jobs/{name}", "UpdateJob", "Change a job's sync, topology, lrScale or workers",
     REST, .has_body = true},
    {"DELETE", "/v1/jobs/{name}", "DeleteJob", "Stop a job and forget it", REST},
    {"POST", "/v1/jobs/{name}:cancel", "CancelJob", "Stop a job and keep its record", REST},
    {"GET", "/v1/jobs/{name}/workers", "ListWorkers", "List each rank's latest worker", REST},
    {"GET", "/v1/jobs/{name}/topology", "GetTopology", "Show an epoch's peer graph", REST},
    {"GET", "/v1/jobs/{name}/epochs", "ListEpochs", "List a job's epochs", REST},
    {"GET", "/v1/jobs/{name}/plan", "GetPlan", "Show a job's plan", REST, .draws_plans = true},
    {"GET", "/v1/jobs/{name}/metrics", "GetMetrics", "Show a job's figures over time", REST,
     .is_table = true},
    {"GET", "/v1/jobs/{name}/events", "ListEvents", "List a job's events", REST},
    {"GET", "/v1/jobs/{name}/logs", "ListLogs", "List what a job's processes printed last", REST},
    {"GET", "/v1/jobs/{name}/manifest", "GetManifest", "Show a job's Kubernetes objects", REST,
     .is_manifest = true},
    {"POST", "/v1/plans", "CreatePlan", "Check and plan a job without creating it", REST,
     .has_body = true, .draws_plans = true},
    {"POST", "/v1/topologies", "PreviewTopology", "Show a job's peer graph without creating it",
     REST, .has_body = true},
    {"GET", "/v1/choices", "GetChoices", "List the algorithms and wires that a job may name", REST},
    {"GET", "/v1/contact", "GetContact", "Show how other machines reach the coordinator", REST},
    {"GET", "/healthz", .kind = RUMOR_ROUTE_HEALTH},
    {"GET", "/metrics", .kind = RUMOR_ROUTE_PROMETHEUS},
    {"GET", "/openapi.json", .kind = RUMOR_ROUTE_OPENAPI},
};
const size_t rumor_route_count = RUMOR_COUNT(rumor_routes);

static const rumor_route connect_route = {"POST", .kind = RUMOR_ROUTE_CONNECT, .has_body = true};
static const rumor_route asset_route = {"GET", .kind = RUMOR_ROUTE_ASSET};

const ProtobufCMethodDescriptor *rumor_rpc_named(const char *name)
{
    return protobuf_c_service_descriptor_get_method_by_name(&rumor__v1__coordinator__descriptor,
                                                            name);
}

/* *name is the part of `path` that stands for `{name}`, and empty without one. */
static bool path_fits(const char *pattern, const char *path, const char **name, size_t *length)
{
    const char *hole = strchr(pattern, '{');
    *name = path;
    *length = 0;
    if (!hole) {
        return strcmp(pattern, path) == 0;
    }
    size_t before = (size_t)(hole - pattern);
    if (strncmp(pattern, path, before) != 0) {
        return false;
    }
    *name = path + before;
    *length = strcspn(*name, "/:");
    return *length > 0 && strcmp(hole + strlen("{name}"), *name + *length) == 0;
}

/* Take the route if the verb is its own, and otherwise remember that the path has that verb. */
static bool take(rumor_match *match, const rumor_route *route, const char *verb)
{
    if (strcmp(route->verb, strcmp(verb, "HEAD") == 0 ? "GET" : verb) == 0) {
        match->route = route;
        match->allowed[0] = '\0';
        return true;
    }
    size_t used = strlen(match->allowed);
    snprintf(match->allowed + used, sizeof match->allowed - used, "%s%s", used ? ", " : "",
             route->verb);
    return false;
}

static const rumor_asset *find_asset(const char *path)
{
    const char *wanted = strcmp(path, "/") == 0 ? "/index.html" : path;
    for (const rumor_asset *asset = rumor_assets; asset->path; asset++) {
        if (strcmp(asset->path, wanted) == 0) {
            return asset;
        }
    }
    return NULL;
}

static rumor_status refuse(const rumor_match *match, const char *verb, const char *path,
                           rumor_error *err)
{
    if (match->allowed[0]) {
        return rumor_fail(err, RUMOR_UNIMPLEMENTED, "%.200s takes %s, not %.20s", path,
                          match->allowed, verb);
    }
    return rumor_fail(err, RUMOR_NOT_FOUND, "there is no route %.200s; /openapi.json lists them",
                      path);
}

rumor_status rumor_route_match(rumor_arena *arena, const char *verb, const char *path,
                               rumor_match *match, rumor_error *err)
{
    *match = (rumor_match){0};
    if (strncmp(path, RUMOR_CONNECT_PREFIX, strlen(RUMOR_CONNECT_PREFIX)) == 0) {
        match->method = rumor_rpc_named(path + strlen(RUMOR_CONNECT_PREFIX));
        if (!match->method) {
            return rumor_fail(err, RUMOR_UNIMPLEMENTED, "there is no method %.200s", path + 1);
        }
        return take(match, &connect_route, verb) ? RUMOR_OK : refuse(match, verb, path, err);
    }
    for (size_t i = 0; i < rumor_route_count; i++) {
        const rumor_route *route = &rumor_routes[i];
        const char *name;
        size_t length;
        if (path_fits(route->path, path, &name, &length) && take(match, route, verb)) {
            match->method = route->method ? rumor_rpc_named(route->method) : NULL;
            match->name = rumor_arena_printf(arena, "%.*s", (int)length, name);
            return match->name ? RUMOR_OK : rumor_fail_memory(err, "a job's name");
        }
    }
    match->asset = find_asset(path);
    if (match->asset && take(match, &asset_route, verb)) {
        return RUMOR_OK;
    }
    return refuse(match, verb, path, err);
}
