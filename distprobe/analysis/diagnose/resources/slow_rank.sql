-- The ranks whose own work keeps taking longer than their peers', which then wait for them.
-- Only durations are compared, so the hosts' clocks need not agree.
WITH own AS (
    SELECT *, data_seconds + forward_seconds + backward_seconds + optimizer_seconds AS own_seconds
    FROM timed_steps
), peers AS (
    -- The lower median, so that one of two ranks can stand out, and for the wait the upper one.
    -- Pipeline stages differ by design.
    SELECT attempt, step, first_rank, quantile_disc(COLUMNS('^(.*)_seconds$'), 0.5) AS 'usual_\1',
        quantile_disc(batch, 0.5) AS usual_batch, -quantile_disc(-wait_seconds, 0.5) AS peers_wait,
        min(host) = max(host) AS one_host
    FROM own GROUP BY attempt, step, first_rank HAVING count(*) > 1
), judged AS (
    -- Ranks that share too few cores take turns at being late.
    SELECT *, own_seconds - usual_own AS excess,
        excess - if(one_host, greatest(0, cpu_wait_seconds - usual_cpu_wait), 0)
            >= greatest($seconds, $share * usual_step) AND peers_wait >= excess / 4 AS late
    FROM own JOIN peers USING (attempt, step, first_rank)
), lasting AS (
    SELECT *, late AND lead(late) OVER later AND count_if(late) OVER (
        later ROWS BETWEEN CURRENT ROW AND ceil($steps)::BIGINT - 1 FOLLOWING
    ) >= 0.8 * $steps AS begins
    FROM judged SEMI JOIN (SELECT attempt, rank FROM judged WHERE late) USING (attempt, rank)
    WINDOW later AS (PARTITION BY attempt, rank ORDER BY step)
), since AS (
    FROM lasting QUALIFY step >= min(step) FILTER (begins) OVER (PARTITION BY attempt, rank)
), by_phase AS (
    SELECT *, unnest([
        {phase: 'data', seconds: data_seconds, usual: usual_data},
        {phase: 'forward', seconds: forward_seconds, usual: usual_forward},
        {phase: 'backward', seconds: backward_seconds, usual: usual_backward},
        {phase: 'optimizer', seconds: optimizer_seconds, usual: usual_optimizer}
    ], recursive := true)
    FROM since
)
SELECT attempt, rank, any_value(host) AS host, phase, min(step) AS step,
    max(step) FILTER (late) AS last_step, count(*) AS n_steps, count_if(late) AS n_late,
    median(seconds) FILTER (late) AS phase_seconds, median(usual) FILTER (late) AS usual_seconds,
    median(excess) FILTER (late) AS lost_seconds, median(usual_step) FILTER (late) AS step_seconds,
    median(peers_wait) FILTER (late) AS peers_wait,
    median(batch) FILTER (late) AS batch, median(usual_batch) FILTER (late) AS usual_batch,
    bool_or(in_tokens) AS in_tokens, median(loader_seconds) FILTER (late) AS loader_seconds,
    mode(sampled_line) FILTER (late AND sampled_phase = phase) AS line
FROM by_phase GROUP BY attempt, rank, phase
QUALIFY row_number() OVER (PARTITION BY attempt, rank ORDER BY phase_seconds - usual_seconds DESC) = 1
ORDER BY lost_seconds DESC, rank;
