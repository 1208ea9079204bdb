-- The view `timed_steps`: each rank's steps that have all their times, and no evaluation in them.
-- A very large run gives its latest steps only.
CREATE OR REPLACE TEMP VIEW timed_steps AS
WITH timed AS (
    SELECT attempt, step, rank, host, first_rank, step_seconds, data_seconds, loader_seconds,
        forward_seconds, backward_seconds, optimizer_seconds, wait_seconds, sampled_phase,
        sampled_line, coalesce(tokens, samples) AS batch, tokens IS NOT NULL AS in_tokens,
        coalesce(cpu_wait_seconds, 0) AS cpu_wait_seconds
    FROM latest_shards
    WHERE kind = 'timing' AND step_seconds > 0 AND data_seconds IS NOT NULL
        AND wait_seconds IS NOT NULL AND evaluation_seconds < step_seconds / 2
), recent AS (
    SELECT step FROM latest WHERE kind = 'timing'
    GROUP BY step QUALIFY sum(sum(n_ranks)) OVER (ORDER BY step DESC) <= 2000000
)
FROM timed SEMI JOIN recent USING (step);
