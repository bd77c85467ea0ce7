/* A job's result for people, on standard output. What is not known is left out. */
#ifndef RUMOR_COORDINATOR_CLI_SUMMARY_H
#define RUMOR_COORDINATOR_CLI_SUMMARY_H

#include <rumor/v1/job.pb-c.h>

/* For a job that has succeeded. */
void rumor_summary_print_scores(const Rumor__V1__JobSpec *spec, const Rumor__V1__Result *result);
void rumor_summary_print_model(const Rumor__V1__JobSpec *spec, const Rumor__V1__Result *result);
/* For any job that has started. */
void rumor_summary_print_counts(const Rumor__V1__JobSpec *spec, const Rumor__V1__Result *result);

#endif
