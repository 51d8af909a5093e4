-- Comes before the scripts that read turns.

-- Two lines: the turn's id, due time and position, and then its record.
local function turn_lines(id, order)
  if not id or id == '' then return 'null\nnull' end
  local turn = fields(prefix .. 'turn:' .. id, 'record', 'due')
  local position = call('ZSCORE', order, id)
  if not turn[1] and not position then return 'null\nnull' end
  local due = tonumber(turn[2]) and turn[2] or 'null'
  return '["' .. id .. '",' .. due .. ',' .. (position or 'null') .. ']\n' .. one_line(turn[1] or '?')
end

