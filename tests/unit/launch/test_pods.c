/* Reading what Kubernetes says of pods. */
#include "common/macros.h"
#include "coordinator/launch/kubernetes_pods.h"
#include "tests/unit/check.h"

#define POD(status) "{'metadata': {'name': 'p'}, 'status': {" status "}}"
#define STATE(state) "'containerStatuses': [{'state': {" state "}}]"
#define WAITING(reason) POD(STATE("'waiting': {'reason': '" reason "', 'message': 'why'}"))
#define FAILED "'phase': 'Failed', "
#define INDEXED(index, finalizers)                                                                 \
    "[{'metadata': {'annotations': {'batch.kubernetes.io/job-completion-index': '" index "'},"     \
    " 'finalizers': [" finalizers "]}}]"
#define TRACKED "'batch.kubernetes.io/job-tracking'"

/* JSON with ' for ". */
static json_t *parse(const char *text)
{
    char *copy = strdup(text);
    for (char *quote; (quote = strchr(copy, '\''));) {
        *quote = '"';
    }
    json_t *json = json_loads(copy, 0, NULL);
    free(copy);
    assert_non_null(json);
    return json;
}

static void a_pods_trouble_is_put_in_words(void **state)
{
    (void)state;
    static const struct {
        const char *pod;
        const char *want; /* NULL: it is well */
    } cases[] = {
        {"{}", NULL},
        {WAITING("ContainerCreating"), NULL},
        {WAITING("ImagePullBackOff"), "pod p cannot pull its image (ImagePullBackOff): why"},
        {WAITING("RunContainerError"), "pod p cannot start (RunContainerError): why"},
        {POD("'conditions': [{'type': 'PodScheduled', 'status': 'True'}]"), NULL},
        {POD(FAILED STATE("'terminated': {'exitCode': 137, 'reason': 'OOMKilled'}")),
         "pod p failed with status 137 (OOMKilled)"},
        {POD(FAILED STATE("'terminated': {'exitCode': 1, 'reason': 'Error',"
                          " 'message': 'Traceback\\r\\nKeyError: 3\\r\\n\\n'}")),
         "pod p failed with status 1 (Error): KeyError: 3"},
        {POD(FAILED "'reason': 'OutOfcpu', 'message': 'why'"), "pod p failed (OutOfcpu): why"},
        {POD(FAILED "'conditions': [{'type': 'DisruptionTarget', 'status': 'True',"
                    " 'reason': 'PreemptionByScheduler', 'message': 'why'}]"),
         "pod p was evicted (PreemptionByScheduler): why"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        json_t *pod = parse(cases[i].pod);
        rumor_pod_trouble trouble;
        assert_int_equal(rumor_pod_diagnose(pod, NULL, &trouble), cases[i].want != NULL);
        assert_string_equal(trouble.message, cases[i].want ? cases[i].want : "");
        json_decref(pod);
    }
}

#define EVENT(uid, reason)                                                                         \
    "{'involvedObject': {'uid': '" uid "'}, 'reason': '" reason "', 'message': 'why'}"

static void events_tell_what_holds_up_a_pod_that_is_being_created(void **state)
{
    (void)state;
    static const struct {
        const char *events;
        const char *want;
    } cases[] = {
        {"[]", ""},
        {"[" EVENT("u", "FailedMount") "]", "pod p cannot mount a volume (FailedMount): why"},
        {"[" EVENT("another", "FailedMount") "]", ""},
        {"[" EVENT("u", "FailedAttachVolume") "," EVENT("u", "SuccessfulAttachVolume") "]",
         "pod p cannot attach a volume (FailedAttachVolume): why"},
        {"[" EVENT("u", "FailedMount") "," EVENT("u", "FailedCreatePodSandBox") "]",
         "pod p cannot be set up (FailedCreatePodSandBox): why"},
        {"[" EVENT("u", "FailedMount") "," EVENT("u", "Pulling") "]", ""},
        {"[" EVENT("u", "Pulled") "," EVENT("u", "FailedMount") "]", ""},
    };
    json_t *pod = parse("{'metadata': {'name': 'p', 'uid': 'u'}, 'status': {" STATE(
        "'waiting': {'reason': 'ContainerCreating'}") "}}");
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        json_t *events = parse(cases[i].events);
        json_t *holdups = rumor_pods_find_holdups(events);
        rumor_pod_trouble trouble;
        assert_int_equal(rumor_pod_diagnose(pod, holdups, &trouble), *cases[i].want != '\0');
        assert_string_equal(trouble.message, cases[i].want);
        json_decref(holdups);
        json_decref(events);
    }
    json_decref(pod);
}

static void a_job_has_shrunk_once_it_has_forgotten_the_higher_indexes(void **state)
{
    (void)state;
    enum { SIZE = 10 };
    static const struct {
        const char *job;
        const char *pods;
        bool want;
    } cases[] = {
        {"{}", "[]", true},
        {"{'status': {'completedIndexes': '1,3-9'}}", "[]", true},
        {"{'status': {'completedIndexes': '1,3-10'}}", "[]", false},
        {"{'status': {'failedIndexes': '10'}}", "[]", false},
        {"{}", INDEXED("9", TRACKED), true},
        {"{}", INDEXED("10", TRACKED), false},
        {"{}", INDEXED("10", "'another'"), true},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        json_t *job = parse(cases[i].job);
        json_t *pods = parse(cases[i].pods);
        if (rumor_pods_have_shrunk(job, pods, SIZE) != cases[i].want) {
            FAIL("%s with %s", cases[i].job, cases[i].pods);
        }
        json_decref(job);
        json_decref(pods);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pods_trouble_is_put_in_words),
        cmocka_unit_test(events_tell_what_holds_up_a_pod_that_is_being_created),
        cmocka_unit_test(a_job_has_shrunk_once_it_has_forgotten_the_higher_indexes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
