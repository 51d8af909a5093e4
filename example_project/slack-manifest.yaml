# Create an app "from a manifest" at api.slack.com/apps, with your host in both URLs.
display_information:
  name: Support
  description: The example support bot of django-chat-state
features:
  bot_user:
    display_name: Support
    always_online: true
  app_home:
    messages_tab_enabled: true
    messages_tab_read_only_enabled: false
oauth_config:
  scopes:
    bot:
      - app_mentions:read
      - channels:history
      - groups:history
      - im:history
      - mpim:history
      - chat:write
      - files:read
settings:
  event_subscriptions:
    request_url: https://bot.example.com/slack/
    bot_events:
      - app_mention
      - message.channels
      - message.groups
      - message.im
      - message.mpim
  interactivity:
    is_enabled: true
    request_url: https://bot.example.com/slack/
  socket_mode_enabled: false
