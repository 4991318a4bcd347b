// The GPUs that both test drivers pretend to drive.
#pragma once

#include <stdio.h>
#include <stdlib.h>

enum { MAX_CARDS = 16, MAX_TILES = 2 };

typedef struct {
  unsigned id, bus, tiles, gib, fp64, integrated;
  char name[64];
} Card;

// TEST_GPUS holds Card's fields, separated by commas, with a semicolon after each card.
static unsigned read_cards(Card cards[MAX_CARDS]) {
  const char* text = getenv("TEST_GPUS");
  unsigned count = 0;
  for (int length = 0; text && count < MAX_CARDS; text += length, count++) {
    Card* card = &cards[count];
    if (sscanf(text, "%x,%x,%u,%u,%u,%u,%63[^;];%n", &card->id, &card->bus, &card->tiles,
               &card->gib, &card->fp64, &card->integrated, card->name, &length) != 7)
      break;
  }
  return count;
}
