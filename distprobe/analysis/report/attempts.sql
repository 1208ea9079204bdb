-- The steps that are drawn, and the attempt that each is read from. With no $attempt, that is every
-- step from its latest attempt. With one, it is that attempt's own steps from $first on, and the
-- $lead captured steps before them.
CREATE OR REPLACE TEMP TABLE report_attempts AS
SELECT step, attempt FROM latest_attempts WHERE $attempt::INTEGER IS NULL
UNION ALL (
    FROM (SELECT DISTINCT step, attempt FROM summary WHERE attempt = $attempt)
    QUALIFY count(*) FILTER (step < $first::BIGINT) OVER (ORDER BY step DESC) <= $lead
)
