-- The largest first error among the regression losses that end lower than they began.
SELECT max(error) AS error FROM (
    SELECT arg_min(if(name = 'mse_loss', sqrt(mean), mean), step) AS error FROM latest
    WHERE kind = 'sample' AND name IN ('mse_loss', 'smooth_l1_loss', 'huber_loss')
        AND mean > 0 AND isfinite(mean)
    GROUP BY name, slot HAVING arg_max(mean, step) < arg_min(mean, step)
);
