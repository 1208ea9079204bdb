-- The ranks on which a spike is past the level $bar.
SELECT DISTINCT rank FROM rank_rows
WHERE step = $step AND kind = $kind AND name = $name AND slot = $slot AND first_rank = $first_rank
    AND CASE $measure WHEN 'rms' THEN log_of(rms) WHEN 'abs_max' THEN log_of(abs_max)
        ELSE -log_of(rms + 1e-300) END > $bar;
