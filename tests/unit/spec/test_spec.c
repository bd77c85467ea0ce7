/* A job's defaults, what is refused, and what may change while it runs. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/cli/job_file.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"
#include "tests/unit/check.h"
#include "tests/unit/spec/expect.h"

#define JOB "name: a\nworkers: 8\n"
#define DATA "data: {train: {x: /x, y: /y}}\n"
#define TRAIN "train: {steps: 1, batch: 4}\n"
#define MODEL "model: {}\n" DATA TRAIN
#define POD(fields) "launch: {kubernetes: {image: i, command: [c], " fields "}}\n"
#define PODS(gpus) "launch: {kubernetes: {image: i, command: [c], gpus: " #gpus "}}\n"

static rumor_status normalize(rumor_arena *arena, const char *text, Rumor__V1__JobSpec **out,
                              rumor_error *err)
{
    assert_int_equal(rumor_job_text_parse(arena, text, strlen(text), out, NULL), RUMOR_OK);
    RUMOR_TRY(rumor_spec_normalize(arena, *out, err));
    char *once = rumor_json_print(*out, false);
    assert_int_equal(rumor_spec_normalize(arena, *out, NULL), RUMOR_OK);
    char *twice = rumor_json_print(*out, false);
    assert_string_equal(once, twice);
    free(once);
    free(twice);
    return RUMOR_OK;
}

/* The text is a job in YAML, a bar, and the changes in JSON. */
static rumor_status update(rumor_arena *arena, const char *text, Rumor__V1__JobSpec **out,
                           rumor_error *err)
{
    char *job = rumor_arena_strdup(arena, text);
    char *patch = job;
    strsep(&patch, "|");
    Rumor__V1__JobSpec *spec = NULL;
    Rumor__V1__UpdateJobRequest *changes = NULL;
    assert_int_equal(normalize(arena, job, &spec, NULL), RUMOR_OK);
    assert_int_equal(rumor_json_parse(arena, &rumor__v1__update_job_request__descriptor, patch,
                                      strlen(patch), (void *)&changes, NULL),
                     RUMOR_OK);
    char *before = rumor_json_print(spec, false);
    rumor_status status = rumor_spec_update(arena, spec, changes, out, err);
    char *after = rumor_json_print(spec, false);
    assert_string_equal(before, after);
    free(before);
    free(after);
    return status;
}

static void defaults_are_filled_in_and_zeros_kept(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {JOB, "{'name':'a','workers':8,'minWorkers':1,'device':'auto',"
              "'grid':{'axes':['data'],'dims':[8]},"
              "'topology':{'graph':'exponential','peers':1,'rounds':[]},"
              "'sync':{'algorithm':'auto','wire':'','group':{'size':1,'stride':1}},"
              "'timeouts':{'leaseSeconds':5.0,'joinSeconds':600.0,'stallSeconds':300.0},"
              "'output':'','lrScale':1.0}"},
        {JOB "topology: {graph: ring}",
         "'sync':{'algorithm':'gossip','every':1,'staleness':1,'wire':'fp32',"
         "'group':{'size':1,'stride':1},'fragments':1},"},
        {JOB "sync: {}\ntopology: {}", "'algorithm':'auto'"},
        {JOB "sync: {wire: fp32}", "'algorithm':'gossip'"},
        {JOB "sync: {group: {size: 1}}", "'algorithm':'gossip'"},
        {JOB "sync: {algorithm: auto, group: {size: 2}}\ntopology: {graph: ring}",
         "'auto','wire':'','group':{'size':2,"},
        {JOB "optimizer: {overrides: [{match: a, group: {size: 2}}]}", "'algorithm':'auto'"},
        {JOB "sync: {staleness: 0}", "'staleness':0"},
        {JOB "sync: {outer: {}}", "'outer':{'kind':'slowmo','every':48,'momentum':0.5,'lr':1.0}"},
        {JOB "sync: {outer: {kind: nesterov}}", "'every':48,'momentum':0.9,'lr':0.7}"},
        {JOB "sync: {algorithm: average, every: 50, outer: {kind: nesterov, momentum: 0}}",
         "'kind':'nesterov','every':1,'momentum':0.0,'lr':0.7}"},
        {JOB "sync: {every: 16, outer: {kind: local}}", "'local','every':1,'momentum':0.6,"},
        {JOB "sync: {staleness: 2}\ngrid: {axes: [data, mine], dims: [4, 2]}", "'staleness':2"},
        {JOB "sync: {staleness: 2, group: {size: 2}}", "'staleness':2"},
        {JOB "sync: {algorithm: allreduce, wire: bf16}", "'wire':'bf16'"},
        {JOB MODEL, "'optimizer':{'kind':'adamw'"},
        {JOB MODEL, "'scale':1.0,'shuffle':true},'train':{'steps':1,'batch':4,'microBatches':1"},
        {JOB "train: {steps: 5}", "'train':{'steps':5,'batch':0,"},
        {"name: a\nworkers: 65536", "'dims':[65536]"},
        {"name: a\nworkers: 129\ntopology: {graph: complete}", "'complete'"},
        {JOB "sync: {algorithm: allreduce}\n"
             "optimizer: {overrides: [{match: a, group: {size: 2}}]}",
         "'group':{'size':2,'stride':1}}]"},
    };
    expect_jobs(normalize, rows, RUMOR_COUNT(rows));
}

static void the_gpus_of_a_pod_are_grouped_by_default(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {JOB PODS(4), "'group':{'size':4,"},
        {JOB PODS(8), "'group':{'size':8,"},
        {JOB PODS(1), "'group':{'size':1,"},
        {JOB PODS(4) "sync: {group: {size: 1}}", "'group':{'size':1,"},
        {JOB PODS(4) "sync: {staleness: 4}", "'group':{'size':1,"},
        {JOB PODS(4) "grid: {axes: [data, model], dims: [4, 2]}", "'group':{'size':2,"},
        {JOB PODS(2) "grid: {axes: [data, model], dims: [2, 4]}", "'group':{'size':1,"},
        {JOB PODS(8) "grid: {axes: [pipe, data], dims: [2, 4]}", "'group':{'size':4,"},
    };
    expect_jobs(normalize, rows, RUMOR_COUNT(rows));
}

static void what_cannot_work_is_refused(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {"workers: 1", "name: required"},
        {"name: My_Job\nworkers: 1", "name: must be a DNS label"},
        {"name: a-\nworkers: 1", "name: must be a DNS label"},
        {"name: a.b\nworkers: 1", "name: must be a DNS label"},
        {"name: a", "workers: required"},
        {"name: a\nworkers: 65537", "workers: must be from 1 to 65536"},
        {JOB "minWorkers: 9", "minWorkers: must be from 1 to 8"},
        {JOB "device: CUDA", "device: unknown device 'CUDA'; did you mean 'cuda'?"},
        {JOB "grid: {axes: [data], dims: [4]}", "grid.dims"},
        {JOB "timeouts: {leaseSeconds: 0}", "timeouts.leaseSeconds: must be from"},
        {JOB "timeouts: {awaySeconds: -1}", "timeouts.awaySeconds: must be from"},
        {JOB "network: {routes: TLS}", "network.routes: unknown choice 'TLS'; did you mean 'tls'?"},
        {JOB "lrScale: NaN", "lrScale: must be from"},
        {JOB "sync: {algorithm: all-reduce}", "did you mean 'allreduce'?"},
        {JOB "sync: {algorithm: Auto}", "did you mean 'auto'?"},
        {JOB "sync: {algorithm: auto, every: 4}", "sync.every: `auto` chooses this itself"},
        {JOB "sync: {algorithm: auto, wire: int8}", "sync.wire: `auto` chooses this itself"},
        {JOB "sync: {wire: int4}", "sync.wire: `gossip` sends the weights themselves"},
        {JOB "sync: {every: 0}", "sync.every: must be from 1"},
        {JOB "sync: {wire: fp8}", "sync.wire: unknown"},
        {JOB "sync: {algorithm: average, wire: bf16}", "sync.wire: `average` takes an exact mean"},
        {JOB "sync: {algorithm: allreduce, staleness: 2}", "sync.staleness: `allreduce` waits"},
        {JOB "sync: {algorithm: allreduce, every: 4}", "use the algorithm `average`"},
        {JOB "sync: {algorithm: allreduce, outer: {}}", "sync.outer: under `allreduce`"},
        {JOB "sync: {outer: {momentum: 1}}", "sync.outer.momentum: must be"},
        {JOB "sync: {every: 2, fragments: 3}", "sync.fragments: a step starts one at most"},
        {JOB "sync: {fragments: 0}", "sync.fragments: must be from 1"},
        {JOB "sync: {algorithm: average, every: 2, fragments: 2}", "sync.fragments: `average`"},
        {JOB "sync: {algorithm: average, outer: {kind: local}}", "share one anchor"},
        {JOB "sync: {outer: {kind: local, every: 2}}", "sync.outer.every: a `local` step"},
        {JOB "sync: {group: {size: 3}}", "sync.group: size 3 times stride 1 does not divide the 8"},
        {JOB "sync: {group: {size: 65536, stride: 65536}}", "does not divide"},
        {JOB "sync: {group: {stride: 0}}", "sync.group.stride: must be at least 1"},
        {JOB "sync: {group: {size: 4}}\ntopology: {peers: 2}", "(a node here is 4 workers)"},
        {"name: a\nworkers: 130\ntopology: {graph: complete}", "would receive 129 models"},
        {JOB "sync: {algorithm: gossip}\noptimizer: {overrides: [{match: a, group: {size: 2}}]}",
         "optimizer.overrides[0].group: `gossip` averages whole models"},
        {JOB "sync: {algorithm: allreduce}\noptimizer: {overrides: [{match: a, group: {size: 3}}]}",
         "optimizer.overrides[0].group: size 3"},
        {JOB MODEL "optimizer: {kind: none}", "optimizer.kind: `none`"},
        {JOB "checkpoint: {every: 5}", "checkpoint: needs `output`"},
        {JOB "output: runs", "output: 'runs' is relative"},
        {JOB "model: {init: w}\n" DATA TRAIN, "model.init: 'w' is relative"},
        {JOB "data: {train: {y: /y}}", "data.train.x: required"},
        {JOB "model: {}\n" TRAIN, "data: required"},
        {JOB "model: {}\n" DATA, "train: required"},
        {JOB "model: {}\n" DATA "train: {batch: 4}", "train.steps: required"},
        {JOB "train: {batch: 4, microBatches: 5}", "train.microBatches: must be from 1 to 4"},
        {JOB "launch: {}", "launch.kubernetes: required"},
        {JOB "launch: {kubernetes: {}}", "launch.kubernetes.image: required"},
        {JOB PODS(3), "`workers` must be a multiple of 3"},
        {JOB "launch: {kubernetes: {image: i, env: {A=B: c}}}", "env: 'A=B' is no variable's name"},
        {JOB "launch: {kubernetes: {image: i, volumes: [{claim: c, path: d}]}}",
         "launch.kubernetes.volumes[0].path: 'd' is relative"},
        {JOB "launch: {kubernetes: {image: i}}", "launch.kubernetes.command: required"},
        {JOB "launch: {kubernetes: {image: i, env: {RANK: 0}}}", "env: RANK tells a worker"},
        {JOB "launch: {kubernetes: {image: i, volumes: [{claim: c, path: /dev/shm}]}}",
         "volumes[0].path: every pod has memory mounted there"},
        {JOB "launch: {kubernetes: {image: i, resources: {limits: {nvidia.com/gpu: 1}}}}",
         "resources: ask for nvidia.com/gpu with `gpus`"},
        {JOB "launch: {kubernetes: {image: i, retries: 1000001}}", "retries: must be from 0"},
        {JOB POD("podSecurity: privileged"), "podSecurity: unknown standard"},
        {JOB POD("runAsUser: 0"), "runAsUser: root needs `podSecurity: baseline`"},
        {JOB POD("runAsGroup: 5"), "runAsGroup: needs `runAsUser`"},
        {JOB POD("serviceAccount: a/b"), "serviceAccount: 'a/b' is no name"},
        {JOB POD("runtimeClass: Kata"), "runtimeClass: 'Kata' is no name"},
        {JOB POD("imagePullSecrets: ['']"), "imagePullSecrets: '' is no name"},
        {JOB POD("labels: {a/b/c: d}"), "labels: 'a/b/c' is no key"},
        {JOB POD("labels: {/b: d}"), "labels: '/b' is no key"},
        {JOB POD("labels: {a: b c}"), "labels.a: takes up to 63"},
        {JOB POD("labels: {rumor/job-id: a}"), "rumor/job-id belongs to the launch"},
        {JOB POD("labels: {app.kubernetes.io/name: rumor}"), "belongs to the launch"},
        {JOB POD("annotations: {batch.kubernetes.io/job-completion-index: 0}"),
         "belongs to the launch"},
        {JOB POD("secrets: [{env: A}]"), "secrets[0].name: '' is no name"},
        {JOB POD("secrets: [{name: s, key: k}]"), "secrets[0].key: needs `env`"},
        {JOB POD("secrets: [{name: s, env: A}]"), "secrets[0].key: required"},
        {JOB POD("secrets: [{name: s, key: k, env: A, path: /s}]"), "secrets[0].path: not with"},
        {JOB POD("secrets: [{name: s, key: k, env: RUMOR_TOKEN}]"), "RUMOR_TOKEN tells a worker"},
        {JOB POD("secrets: [{name: s, key: k, env: A}], env: {A: b}"), "A is set twice"},
        {JOB POD("secrets: [{name: s, path: /a}], volumes: [{claim: c, path: /a}]"),
         "secrets[0].path: volumes[0] is mounted there too"},
        {JOB POD("volumes: [{claim: c, path: /run/rumor/home}]"), "that is the pod's own"},
        {JOB "output: /a/b\n" POD("volumes: [{claim: c, path: /a, readOnly: true}]"),
         "volumes[0], which is read-only"},
        {JOB
         "output: /a/b\n" POD("volumes: [{claim: c, path: /a}], secrets: [{name: s, path: /a/b}]"),
         "secrets[0], which is read-only"},
    };
    expect_refusals(normalize, rows, RUMOR_COUNT(rows));
}

static void a_running_job_can_change(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {JOB "|{\"workers\":5}", "'workers':5,'minWorkers':1,'device':'auto',"
                                 "'grid':{'axes':['data'],'dims':[5]}"},
        {JOB "grid: {axes: [data, model], dims: [4, 2]}|{\"workers\":12}", "'dims':[6,2]"},
        {JOB "grid: {axes: [pipe, data]}|{\"workers\":8}", "'dims':[4,2]"},
        {JOB "topology: {graph: bipartite-linear, peers: 4}|{\"workers\":3}", "'peers':4"},
        {JOB "topology: {peers: 2}|{\"topology\":{\"graph\":\"ring\"}}", "'ring','peers':1"},
        {JOB "|{\"topology\":{\"graph\":\"ring\"}}", "'algorithm':'auto'"},
        {JOB "|{\"sync\":{\"every\":4}}", "'algorithm':'gossip','every':4,"},
        {JOB "sync: {every: 4}|{\"sync\":{}}", "'algorithm':'auto'"},
        {JOB "sync: {every: 4}|{\"sync\":{\"algorithm\":\"allreduce\"}}", "'allreduce','every':1,"},
        {JOB "sync: {group: {size: 2}}|{\"workers\":5,\"sync\":{\"every\":2}}",
         "'group':{'size':1,"},
        {JOB "|{\"lrScale\":0}", "'lrScale':0.0"},
    };
    expect_jobs(update, rows, RUMOR_COUNT(rows));
}

static void changes_that_cannot_work_are_refused(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {JOB "grid: {axes: [pipe, data]}|{\"workers\":16}", "`data` is the grid's first axis"},
        {JOB "sync: {group: {size: 2}}|{\"workers\":5}", "workers: must be a multiple of 2"},
        {JOB "minWorkers: 4|{\"workers\":3}", "below the job's minWorkers"},
        {JOB "|{\"sync\":{\"group\":{\"size\":3}}}", "sync.group: size 3"},
        {JOB "|{\"workers\":0}", "workers: must be from 1"},
        {JOB "|{\"lrScale\":-1}", "lrScale: must be from 0"},
        {JOB "|{\"workers\":3,\"topology\":{\"graph\":\"bipartite-linear\"}}", "topology."},
        {JOB "topology: {graph: complete}|{\"workers\":200}", "would receive 199 models"},
    };
    expect_refusals(update, rows, RUMOR_COUNT(rows));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_are_filled_in_and_zeros_kept),
        cmocka_unit_test(the_gpus_of_a_pod_are_grouped_by_default),
        cmocka_unit_test(what_cannot_work_is_refused),
        cmocka_unit_test(a_running_job_can_change),
        cmocka_unit_test(changes_that_cannot_work_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
