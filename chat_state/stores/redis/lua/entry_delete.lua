local user, batch = ARGV[2], ARGV[3]
local members = call('ZRANGEBYLEX', prefix .. 'entry-order:' .. user, '[*', '(*:', 'LIMIT', 0, batch)
for _, member in ipairs(members) do drop_entry(user, string.sub(member, 2)) end
return #members
