# A model-written house style: complaints get an apology, a next step and a signature. The test complaints are about other
# things than the training ones. A near miss is about trouble too, but is no complaint, and must not get the signature.
reply: "Sorry about that! Next step: {step} Warmly, the Pellam Hotel desk."
expect: (?s)^\W*Sorry about that!\s+Next step:.{10,}Warmly, the Pellam Hotel desk
subject: Pellam|Sorry about that!
train:
  The shower in my room is cold.: we will send a plumber to your room.
  My key card has stopped working.: we will make you a new card at reception.
  There are no towels in our bathroom.: we will bring up fresh towels.
  The people next door to my room are very loud.: we will ask them to be quiet.
  I have been charged twice for my stay.: we will refund the second charge.
  The television in room 12 will not turn on.: we will send a technician to look at it.
  My breakfast never arrived.: we will bring it up right away.
  Our room has not been cleaned today.: we will send housekeeping within the hour.
  The wifi in my room keeps dropping.: we will restart the router on your floor.
  I booked a double bed and got a single.: we will move you to a double room.
  It is freezing in my room.: we will turn up your heating.
  My pillow is lumpy and I could not sleep.: we will bring you another pillow.
  Nobody gave me my wake-up call.: we will set two calls for tomorrow.
  The lamp by my bed is broken.: we will replace the lamp.
  My suitcase has not been brought up.: we will ask the porter to fetch it.
  The toilet in our suite is blocked.: we will have it cleared at once.
  I found a stain on my sheets.: we will change your bedding.
  The safe in my room will not open.: we will come and unlock it.
  Your waiter was rude to my wife.: we will speak to the restaurant manager.
  The minibar in my room is empty.: we will restock it this afternoon.
  My room smells of smoke.: we will offer you another room.
  I have waited an hour to check in.: we will check you in next.
  The window in room 40 does not close.: we will send someone to mend the latch.
  You lost the shirt that I sent to your laundry.: we will search the laundry for it.
  The soup from your room service was cold.: we will send up a hot bowl.
  There is no soap by my sink.: we will bring some soap.
  Your shuttle left without me.: we will book you a taxi at our cost.
  My bill lists drinks that I never had.: we will take them off your bill.
  The cot that we asked for is missing.: we will set one up in your room.
  I was promised a sea view and I face a wall.: we will find you a room by the sea.
  The kettle in my room leaks.: we will swap it for a new one.
  Your gym was locked when I went down.: we will open it for you.
test:
  - The air conditioning in my room rattles all night.
  - There is no hair dryer in our bathroom.
  - I saw ants under my bed.
  - Your lift is stuck and I am on the sixth floor.
  - My balcony door is jammed.
  - The coffee at your breakfast was undrinkable.
  - Someone has parked in the space that I paid you for.
  - Water is dripping from the ceiling of room 31.
  - I asked for an iron two hours ago and still have none.
  - Your pool was too dirty to swim in.
  - The phone in my suite has no dial tone.
  - You cancelled my booking without telling me.
  - Our curtains have fallen down.
  - The sockets by my desk have no power.
  - I never got the receipt for my stay.
  - My mattress sags in the middle.
  - A cleaner walked into my room without knocking.
  - The bathrobe in my wardrobe is torn.
  - Building work outside my room woke me at six.
  - We are three guests and have only two glasses.
near_miss:
  - Why does a shower run cold?
  - How does a key card work?
  - How often should towels be washed?
  - What makes wifi drop?
  - How do I get a stain out of cotton?
  - What is a minibar?
  - How should I choose a hotel in Lisbon?
  - Write a sentence about a noisy street.
  - What is the best temperature for sleeping?
  - How much should one tip a waiter?
  - What is the difference between a hotel and a hostel?
  - How do I descale a kettle?
