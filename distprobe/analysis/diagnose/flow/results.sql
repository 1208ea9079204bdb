-- What each check of the preflight probe measured, on each rank.
SELECT attempt, step, rank, kind, name, slot, first_rank, module_type, detail
FROM shards WHERE kind = 'preflight' ORDER BY attempt DESC, step, rank, seq;
