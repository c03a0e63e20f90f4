"""Pure functions of records: findings, statistics, ranking, scaling, comparison."""
