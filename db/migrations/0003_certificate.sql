-- The coordinator's own certificate and its private key, as PEM. Here, so that a restored copy has
-- the same pin. NULL until it first serves one.
ALTER TABLE coordinator ADD COLUMN certificate TEXT;
