local now = clock()
local refused = refusal(now)
if refused then return refused end
append_entry(now, unpack(ARGV, 6, 12))
return record_step()
