"""An attack is three independent choices: a trigger, how it trains, and what it sends."""
