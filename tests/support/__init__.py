"""Small models, fakes and helpers that tests share."""
