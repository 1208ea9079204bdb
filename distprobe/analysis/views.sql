-- The views that derive from `shards` and `summary`.

SET TimeZone = 'UTC';

-- A restarted job may repeat steps. Readers take each step from the last attempt that reached it.
-- A table, so that DuckDB knows it to be the small side of the joins below.
CREATE TABLE latest_attempts AS SELECT step, max(attempt) AS attempt FROM summary GROUP BY step;
CREATE VIEW latest AS FROM summary SEMI JOIN latest_attempts USING (step, attempt);
CREATE VIEW latest_shards AS FROM shards SEMI JOIN latest_attempts USING (step, attempt);
