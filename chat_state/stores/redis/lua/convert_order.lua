-- Puts one conversation's converted entries into its index, by their times and before all newer ones.
local conversation = call('SPOP', prefix .. 'converted-in:' .. ARGV[2])
if not conversation then return 0 end
local converted, index = prefix .. 'converted-entries:' .. conversation, prefix .. 'entries-in:' .. conversation
local members = call('ZRANGE', converted, 0, -1)
for _, member in ipairs(call('ZRANGE', index, 0, -1)) do call('ZINCRBY', index, #members, member) end
for place, member in ipairs(members) do
  if call('HEXISTS', prefix .. 'entries:' .. string.sub(member, 1, -17), string.sub(member, -16)) == 1 then
    call('ZADD', index, place, member)
  end
end
call('DEL', converted)
return 1
