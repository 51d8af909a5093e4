-- After the fence and the head come three lists, each led by its length: removed turns, saved turns and actions.
local conversation, scope, key, seen, adds = take(5)
local version, head_record, is_busy, head_due, idle_until = take(5)
local head = prefix .. 'head:' .. conversation
if (call('HGET', head, 'version') or '') ~= seen then return 0 end
local refused = ARGV[2] ~= '' and refusal(clock())
if refused then return refused end
if adds == '' then allow_when_full() end
call('HSET', head, 'version', version, 'record', head_record)
file_head(conversation, scope, key, is_busy, head_due, idle_until)

for _ = 1, take(1) do
  local id, duplicate_until = take(2)
  unfile_turn(conversation, scope, id)
  call('DEL', prefix .. 'turn:' .. id)
  if duplicate_until ~= '' then call('SET', prefix .. 'receipt:' .. id, 1, 'PXAT', duplicate_until) end
end

for _ = 1, take(1) do save_turn(conversation, scope, take(10)) end

for _ = 1, take(1) do
  local id, fixed, expires, choice, by, decided, decider = take(7)
  local action = prefix .. 'action:' .. id
  if call('EXISTS', action) == 1 then
    call('HSET', action, 'fixed', fixed, 'expires', expires, 'choice', choice, 'by', by,
      'decided', decided, 'decider', decider)
    rank('expiring-actions', id, expires)
    if decider ~= '' then call('SADD', prefix .. 'actions-of:' .. decider, id) end
  end
end
return record_step()
