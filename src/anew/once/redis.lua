-- One batch of commands from one process. Running it twice does no harm.
-- It comes and goes as one string each way, which Python handles much faster than an array.
local batch = ARGV[1]
local owner, number, silence, beats, prefix, at = struct.unpack('>c16I8I4BI2c0', batch)
local fence, identity, day = prefix .. 'batch:' .. owner, prefix .. 'store', 86400000
local refusal, aof = nil, '-'

-- A batch that was given up may still arrive, and must not claim again what a later one has freed.
if tonumber(redis.call('GET', fence) or 0) > number then return end
local failure = redis.pcall('SET', fence, number, 'PX', day).err
if failure then
    if not string.find(failure, 'OOM', 1, true) then return redis.error_reply(failure) end
    -- Redis is full. It lets a script go on once that has made a write that needs no memory,
    -- and handlers that have started must still get their outcomes stored.
    refusal = 'M'
    redis.call('PEXPIRE', fence, day)
    redis.call('SET', fence, number, 'PX', day)
end

local function info(section, field)
    local text = redis.call('INFO', section)
    local _, last = string.find(text, '\n' .. field .. ':', 1, true)
    return string.match(text, '^%S+', last + 1)
end

-- The store's id changes with whatever can lose records: a flush, a failover, a restart or eviction.
-- The last two are slow to ask about, and are left to heartbeats. A new connection begins with one.
local known, history = redis.call('GET', identity) or '', info('replication', 'master_replid')
local store = string.sub(known, 1, 16)
if beats == 1 or string.sub(known, 17, 16 + #history) ~= history then
    redis.call('SET', prefix .. 'alive:' .. owner, '', 'PX', silence)
    local policy = info('memory', 'maxmemory_policy')
    if policy ~= 'noeviction' then refusal = 'E' end
    aof = info('persistence', 'aof_enabled')
    history = history .. info('server', 'run_id') .. policy
    if known ~= store .. history then
        store = string.sub(redis.sha1hex(history .. table.concat(redis.call('TIME'), '.')), 1, 16)
        redis.call('SET', identity, store .. history)
    end
end

local function read(found)
    if not found then return 'O' end
    if string.sub(found, 1, 1) ~= '@' then return 'F' .. found end
    local alive = redis.call('EXISTS', prefix .. 'alive:' .. string.sub(found, 2, 17)) == 1
    return (alive and 'F' or 'A') .. string.sub(found, 18)
end

local function claim(key, found, mine, expected, life)
    if found == mine then return 'W' end
    if found then return read(found) end
    if refusal then return refusal end
    if expected ~= '' and expected ~= store then return 'O' end
    redis.call('SET', key, mine, 'PX', life)
    return 'W'
end

local function remove(key, found, record)
    if not found or string.sub(read(found), 2) ~= record then return 'O' end
    redis.call('DEL', key)
    return 'F'
end

local reply = {refusal or '-', aof, store}
while at <= #batch do
    local action, name, life, mine, rest, result
    action, name, life, mine, rest, at = struct.unpack('>c1Bc0I8Bc0I4c0', batch, at)
    local key = prefix .. 'key:' .. name
    local found = redis.pcall('GET', key)
    if type(found) == 'table' then
        if not string.find(found.err, 'WRONGTYPE', 1, true) then return redis.error_reply(found.err) end
        found = '' -- A value of another type is a damaged record.
    end
    mine, life = '@' .. owner .. mine, string.format('%d', life)
    if action == 'C' then
        result = claim(key, found, mine, rest, life)
    elseif action == 'R' then
        result = read(found)
    elseif action == 'X' then
        result = remove(key, found, rest)
    elseif action == 'F' then
        if found == mine then redis.call('DEL', key) end
    elseif found == mine or not found then
        redis.call('SET', key, rest, 'PX', life)
    end
    if result then reply[#reply + 1] = struct.pack('>I4c0', #result, result) end
end
return table.concat(reply)
