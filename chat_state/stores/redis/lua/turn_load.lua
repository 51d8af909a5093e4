local conversation, turn, action = ARGV[2], ARGV[3], ARGV[4]
return '[' .. table.concat({
  text(clock()),
  call('HGET', prefix .. 'head:' .. conversation, 'record') or '{}',
  call('EXISTS', prefix .. 'subscribed:' .. conversation),
  call('EXISTS', prefix .. 'receipt:' .. turn),
  turn_json(turn),
  turn_json(call('ZRANGE', prefix .. 'order:' .. conversation, 0, 0)[1]),
  turn_json(call('ZRANGE', prefix .. 'due:' .. conversation, 0, 0)[1]),
  action_json(action),
}, ',') .. ']'
