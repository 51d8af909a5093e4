local index, cutoff, batch = prefix .. ARGV[2], ARGV[3], ARGV[4]
local members = call('ZRANGEBYSCORE', index, '-inf', cutoff, 'LIMIT', 0, batch)
for _, member in ipairs(members) do
  call('ZREM', index, member) -- A damaged entry does not say which indexes it is in.
  drop_entry(string.sub(member, 1, -17), string.sub(member, -16))
end
return #members
