-- The ranks whose backward pass of $step had a NaN or Inf when it reached their first block.
-- There are none unless some other rank's was finite there.
SELECT rank FROM latest_shards
WHERE step = $step AND kind = 'pulse' AND name = 'activation_grad' AND first_rank = $first_rank
GROUP BY rank
QUALIFY sum(n_nan + n_inf) > 0 AND min(sum(n_nan + n_inf)) OVER () = 0
ORDER BY rank;
