local cutoff, batch = ARGV[2], ARGV[3]
local ids = call('ZRANGEBYSCORE', prefix .. 'expiring-actions', '-inf', cutoff, 'LIMIT', 0, batch)
for _, id in ipairs(ids) do drop_action(id) end
return #ids
