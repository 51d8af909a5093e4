local conversation, turn, action = unpack(ARGV, 2, 4)
local order = prefix .. 'order:' .. conversation
local front = call('ZRANGE', order, 0, 0)[1]
local soonest = call('ZRANGE', prefix .. 'due:' .. conversation, 0, 0)[1]
local head = fields(prefix .. 'head:' .. conversation, 'version', 'record')
return lines({
  '[' .. text(clock()) .. ',' .. call('EXISTS', prefix .. 'subscribed:' .. conversation) .. ','
    .. call('EXISTS', prefix .. 'receipt:' .. turn) .. ',' .. cjson.encode(head[1] or '') .. ']',
  one_line(head[2] or '{}'),
  turn_lines(turn, order),
  turn_lines(front, order),
  turn_lines(soonest, order),
  action_json(action),
})
