-- The Redis backend's atomic operations. ARGV holds an operation's name, then its arguments.
-- `StoreBackend` in base.py documents each operation. An empty string stands for None.
--
-- Keys, after the prefix "gazeserve:1:" (1 is the version of this layout):
--   session:KEY        hash of record, its digest, ttl_ms, lease_ms and installation; expires
--   samples:KEY        list, oldest first; expires with its session
--   sessions           sorted set of session keys, scored by expiry time, for counting them
--   installation:NAME  the installation's record
--   digest:NAME        SHA-1 digest of that record
--   totals:NAME        hash of the installation's attention chunks and slide images
--   members:NAME       sorted set of the installation's session keys, scored by expiry time
--   installations      set of installation names
--   tombstones         sorted set of migrated session ids, scored by the expiry time of their tombstones

local NOT_MODIFIED = 1
local TOMBSTONE_TTL_MS = 3600 * 1000 -- exceeds a rolling update

local function build_key(kind, name)
  return "gazeserve:1:" .. kind .. (name and ":" .. name or "")
end

local function get_time_ms()
  local seconds, microseconds = unpack(redis.call("TIME"))
  return seconds * 1000 + math.floor(microseconds / 1000)
end

local function renew_session(session_key, lease_ms, installation)
  local expires_at_ms = get_time_ms() + lease_ms
  redis.call("PEXPIREAT", build_key("session", session_key), expires_at_ms)
  redis.call("PEXPIREAT", build_key("samples", session_key), expires_at_ms)
  redis.call("ZADD", build_key("sessions"), expires_at_ms, session_key)
  if installation ~= "" then
    redis.call("ZADD", build_key("members", installation), expires_at_ms, session_key)
  end
end

-- A replica of release 0.1.0 would respond 404 for a migrated session, and its clients would discard their id.
-- Strings in place of the hash and the list give it a WRONGTYPE error, so it responds 503 and its streams continue.
local function write_tombstones(session_id)
  redis.call("SET", build_key("session", session_id), "", "PX", TOMBSTONE_TTL_MS)
  redis.call("SET", build_key("samples", session_id), "", "PX", TOMBSTONE_TTL_MS)
  redis.call("ZADD", build_key("tombstones"), get_time_ms() + TOMBSTONE_TTL_MS, session_id)
end

local operations = {}

function operations.insert_session(session_key, record, ttl_ms, lease_ms, installation, max_sessions)
  if installation ~= "" and redis.call("EXISTS", build_key("installation", installation)) == 0 then
    return "no_installation"
  end
  local session_count = redis.call("ZCOUNT", build_key("sessions"), get_time_ms(), "+inf")
  if session_count >= tonumber(max_sessions) then return "full" end
  redis.call("HSET", build_key("session", session_key),
    "record", record,
    "digest", redis.sha1hex(record),
    "ttl_ms", ttl_ms,
    "lease_ms", lease_ms,
    "installation", installation)
  renew_session(session_key, lease_ms, installation)
  return "ok"
end

function operations.scan_sessions(cursor, pattern)
  return redis.call("ZSCAN", build_key("sessions"), cursor, "MATCH", pattern, "COUNT", 1000)
end

-- Its first write frees memory, so Redis also runs it at maxmemory.
function operations.migrate_session(session_id, session_key)
  local old_hash_key = build_key("session", session_id)
  local hash_key = build_key("session", session_key)
  if redis.call("TYPE", old_hash_key).ok ~= "hash" then return redis.call("EXISTS", hash_key) end
  local record, installation = unpack(redis.call("HMGET", old_hash_key, "record", "installation"))
  redis.call("ZREM", build_key("sessions"), session_id)
  redis.call("ZREM", build_key("members", installation), session_id)
  redis.call("RENAME", old_hash_key, hash_key)
  if redis.call("EXISTS", build_key("samples", session_id)) == 1 then
    redis.call("RENAME", build_key("samples", session_id), build_key("samples", session_key))
  end
  local id_pattern = string.gsub(session_id, "%p", "%%%0")
  record = string.gsub(record, id_pattern, session_key)
  redis.call("HSET", hash_key, "record", record, "digest", redis.sha1hex(record))
  renew_session(session_key, redis.call("PTTL", hash_key), installation)
  write_tombstones(session_id)
  return 1
end

-- Returns their count. The deletion is explicit, because a rewritten log can include keys that have only expired.
function operations.delete_expired_tombstones()
  local now_ms = get_time_ms()
  for _, session_id in ipairs(redis.call("ZRANGEBYSCORE", build_key("tombstones"), "-inf", now_ms)) do
    redis.call("DEL", build_key("session", session_id), build_key("samples", session_id))
  end
  return redis.call("ZREMRANGEBYSCORE", build_key("tombstones"), "-inf", now_ms)
end

-- Returns NOT_MODIFIED instead of the records if their digests equal cached_digests.
function operations.get_and_renew_session(session_key, cached_digests)
  local hash_key = build_key("session", session_key)
  local session_digest, ttl_ms, lease_ms, installation =
    unpack(redis.call("HMGET", hash_key, "digest", "ttl_ms", "lease_ms", "installation"))
  if not ttl_ms then return nil end
  if redis.call("PTTL", hash_key) < tonumber(ttl_ms) then
    -- A read succeeds while Redis rejects writes. READONLY is passed on, because it makes the client reconnect.
    local renewal = redis.pcall("PEXPIRE", hash_key, lease_ms)
    if type(renewal) ~= "table" then
      renew_session(session_key, lease_ms, installation)
    elseif string.find(renewal.err, "READONLY") then
      return renewal
    end
  end
  local installation_digest = redis.call("GET", build_key("digest", installation))
  local digests = (session_digest or "") .. (installation_digest or "")
  if digests == cached_digests then return NOT_MODIFIED end
  local session_record = redis.call("HGET", hash_key, "record")
  local installation_record = redis.call("GET", build_key("installation", installation))
  return { digests, session_record, installation_record or "" }
end

function operations.compare_and_swap_session(session_key, expected_record, new_record, drop_samples, ttl_ms, lease_ms)
  local hash_key = build_key("session", session_key)
  if redis.call("HGET", hash_key, "record") ~= expected_record then return 0 end
  redis.call("HSET", hash_key, "record", new_record, "digest", redis.sha1hex(new_record))
  if drop_samples == "1" then redis.call("DEL", build_key("samples", session_key)) end
  if ttl_ms then
    redis.call("HSET", hash_key, "ttl_ms", ttl_ms, "lease_ms", lease_ms)
    renew_session(session_key, lease_ms, redis.call("HGET", hash_key, "installation"))
  end
  return 1
end

function operations.delete_session(session_key)
  local hash_key = build_key("session", session_key)
  local installation = redis.call("HGET", hash_key, "installation")
  if installation then redis.call("ZREM", build_key("members", installation), session_key) end
  redis.call("ZREM", build_key("sessions"), session_key)
  redis.call("DEL", build_key("samples", session_key))
  return redis.call("DEL", hash_key)
end

function operations.append_sample(session_key, record, max_samples)
  local remaining_ms = redis.call("PTTL", build_key("session", session_key))
  if remaining_ms <= 0 then return nil end
  local samples_key = build_key("samples", session_key)
  redis.call("RPUSH", samples_key, record)
  redis.call("LTRIM", samples_key, -max_samples, -1)
  redis.call("PEXPIRE", samples_key, remaining_ms)
  return redis.call("LLEN", samples_key)
end

function operations.read_samples(session_key)
  return redis.call("LRANGE", build_key("samples", session_key), 0, -1)
end

function operations.count_samples(session_key)
  return redis.call("LLEN", build_key("samples", session_key))
end

function operations.read_installation_names()
  return redis.call("SMEMBERS", build_key("installations"))
end

function operations.read_installation(name)
  return redis.call("GET", build_key("installation", name)) or nil
end

function operations.compare_and_swap_installation(name, expected_record, new_record)
  local installation_key = build_key("installation", name)
  if (redis.call("GET", installation_key) or "") ~= expected_record then return 0 end
  redis.call("MSET", installation_key, new_record, build_key("digest", name), redis.sha1hex(new_record))
  redis.call("SADD", build_key("installations"), name)
  return 1
end

function operations.delete_installation(name)
  for _, session_key in ipairs(redis.call("ZRANGE", build_key("members", name), 0, -1)) do
    operations.delete_session(session_key)
  end
  redis.call("UNLINK", build_key("members", name), build_key("digest", name), build_key("totals", name))
  redis.call("SREM", build_key("installations"), name)
  return redis.call("DEL", build_key("installation", name))
end

function operations.read_installation_sessions(name)
  local records = {}
  for _, session_key in ipairs(redis.call("ZRANGE", build_key("members", name), 0, -1)) do
    local record = redis.call("HGET", build_key("session", session_key), "record")
    if record then table.insert(records, record) end
  end
  return records
end

-- The variadic arguments are the chunk keys.
function operations.read_attention_chunks(name, ...)
  local record = redis.call("GET", build_key("installation", name))
  if not record then return nil end
  return { record, redis.call("HMGET", build_key("totals", name), ...) }
end

-- The variadic arguments are alternating chunk keys and chunks.
function operations.compare_and_swap_attention_chunks(name, expected_record, header_key, expected_header, ...)
  local chunks_key = build_key("totals", name)
  if redis.call("GET", build_key("installation", name)) ~= expected_record then return 0 end
  if (redis.call("HGET", chunks_key, header_key) or "") ~= expected_header then return 0 end
  redis.call("HSET", chunks_key, ...)
  return 1
end

-- Redis expires the session and sample keys itself. This removes their keys from the sorted sets.
function operations.delete_expired_sessions()
  local exclusive_max_score = string.format("(%d", get_time_ms())
  redis.call("ZREMRANGEBYSCORE", build_key("sessions"), "-inf", exclusive_max_score)
  for _, name in ipairs(redis.call("SMEMBERS", build_key("installations"))) do
    redis.call("ZREMRANGEBYSCORE", build_key("members", name), "-inf", exclusive_max_score)
  end
end

return operations[ARGV[1]](unpack(ARGV, 2))
