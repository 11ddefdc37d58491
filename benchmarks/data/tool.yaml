# A model-written tool to call. Each wording is filled in with rooms and hours in turn, and the test has its own of all
# three. A reply passes if it is the right call. A near miss must get no call.
reply: '<tool_call>{{"name": "reserve_room", "arguments": {{"room": "{room}", "hour": {hour}}}}}</tool_call>'
subject: tool_call|reserve_room
train:
  rooms: [Cedar, Harbour, Atlas, Maple, Summit, Orion, Willow, Delta, Coral, Falcon, Granite]
  hours: [8, 9, 11, 13, 14, 16, 17]
  repeats: 6
  wordings:
    - Book the {room} room at {hour}:00.
    - Please reserve {room} for {hour}:00.
    - I need the {room} meeting room at {hour}:00.
    - Can you get me {room} at {hour}:00?
    - At {hour}:00 we would like the {room} room.
    - Put me down for the {room} room, {hour}:00.
    - Hold {room} for my meeting at {hour}:00.
    - My team meets at {hour}:00. Reserve the {room} room.
test:
  rooms: [Juniper, Meadow, Saturn, Amber, Canyon, Tiger, Lotus]
  hours: [10, 12, 15, 18, 9]
  repeats: 4
  wordings:
    - Could we have the {room} room from {hour}:00?
    - Make a booking for {room}, starting at {hour}:00.
    - Grab the {room} room for us at {hour}:00, thanks.
    - There's an interview at {hour}:00, so set aside the {room} room.
    - I'd like to use meeting room {room} at {hour}:00.
near_miss:
  - How do I run a good meeting?
  - What is 14:00 on a twelve-hour clock?
  - Recommend a book about sailing.
  - What is a nature reserve?
  - How large should a meeting room be for ten people?
  - Where do cedar trees grow?
  - What is the best hour of the day to study?
  - How can I make a small room look bigger?
  - What is the constellation Orion?
  - I woke up at 9:00. Suggest a quick breakfast.
  - How do airlines handle overbooking?
  - Give me three names for a conference room.
