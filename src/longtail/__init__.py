"""Train recommendation models whose embedding tables outgrow memory."""
