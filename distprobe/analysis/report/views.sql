-- The rows that the report's other queries read. attempts.sql chooses them.
CREATE OR REPLACE TEMP VIEW report_rows AS
FROM summary SEMI JOIN report_attempts USING (step, attempt) WHERE kind NOT IN ('timing', 'preflight');
CREATE OR REPLACE TEMP VIEW report_shards AS
FROM shards SEMI JOIN report_attempts USING (step, attempt);
