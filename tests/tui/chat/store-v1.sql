-- A store of schema version 1. It must open in every later release, so never edit it.
BEGIN;
CREATE TABLE chats (
    id TEXT PRIMARY KEY, title TEXT NOT NULL, system TEXT NOT NULL, options TEXT NOT NULL,
    updated_at REAL NOT NULL
);
CREATE TABLE messages (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, parent_id TEXT,
    chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
    role TEXT NOT NULL, text TEXT NOT NULL, reasoning TEXT NOT NULL, finish_reason TEXT,
    details TEXT NOT NULL
);
CREATE INDEX messages_of_chat ON messages (chat_id);
CREATE TABLE preferences (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA application_id = 1701081968;
PRAGMA user_version = 1;
COMMIT;
INSERT INTO chats VALUES ('c', 'a', 's', '{"top_k":3}', 1798000000.0);
INSERT INTO messages VALUES
    (1, 'm1', NULL, 'c', 'user', 'a', '', NULL, '{}'),
    (2, 'm2', 'm1', 'c', 'assistant', 'b', '', 'error', '{"error":"e"}'),
    (3, 'm3', 'm1', 'c', 'assistant', 'c', 'r', 'stop', '{"model":"m","seed":1,"context_tokens":9,
        "reply_tokens":2,"tokens_per_s":4.5,"drafted":[[0,1]]}');
INSERT INTO preferences VALUES ('theme', '"nord"');
